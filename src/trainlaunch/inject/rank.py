"""What mpirun or torchrun starts in place of a rank. See ``proxy.py``."""

import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    os._exit(__import__("inject.proxy").proxy.main(*sys.argv[1:]))
