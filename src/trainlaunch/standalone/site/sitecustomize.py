"""Starts the watcher in a Python of the job, and then hides itself.

trainlaunch-watch.pth puts this folder on the path in the launcher's own environment, and
PYTHONPATH does in any other. That Python may be of any age, so the syntax here is old too.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
if _here + os.sep in sys.path:
    # The .pth file found us, and will do so for this Python's children.
    _paths = [path for path in os.environ.pop("PYTHONPATH", _here).split(":") if path != _here]
    if _paths:
        os.environ["PYTHONPATH"] = ":".join(_paths)
sys.path[:] = [path for path in sys.path if path.rstrip(os.sep) != _here]

_own = sys.modules.pop(__name__)
try:
    # The environment's own, which this one has displaced.
    __import__(__name__)
except ImportError as _error:
    if getattr(_error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _own)

if sys.version_info >= (3, 8):  # noqa: UP036
    # The script may have modules with the standard library's names. Ours must not be those,
    # and must not stay in their way.
    _path, _loaded, _library = sys.path[:], set(sys.modules), os.path.dirname(os.__file__)
    sys.path[:] = [path for path in _path if path.startswith(_library) and "-packages" not in path]
    sys.path.append(os.path.dirname(os.path.dirname(_here)))
    try:  # noqa: SIM105
        __import__("standalone.watch").watch.start()
    except Exception:
        pass  # The program must run, whether or not it can be watched.
    sys.path[:] = _path
    for _name in set(sys.modules) - _loaded - set(sys.builtin_module_names):
        del sys.modules[_name]
