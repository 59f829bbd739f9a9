"""Runs one of this folder's programs, in a Python that has been started with -I -S.

Usage: run.py MODULE [ARGUMENT ...]
"""

import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    module = __import__(f"inject.{sys.argv[1]}", fromlist=["main"])
    os._exit(module.main(*sys.argv[2:]) or 0)
