"""The watcher's passive part, which is all that most Pythons of a job ever load.

It starts no thread, opens no descriptor and handles no signal. It loads ``watcher.py`` in three
cases: this Python is the user's program or a launcher's rank, it imports a training framework, or
it has ended with an uncaught exception. Under the setting ``autosave``, it loads that package in a
Python that imports a Trainer.

trainlaunch-watch.pth puts this folder on the path in the launcher's own environment, and
PYTHONPATH does in any other. That Python may be of any age, so the syntax here is old too.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any  # noqa: F401

_SITE = os.path.dirname(os.path.abspath(__file__))
_EXCEPTHOOK = sys.__excepthook__
_FRAMEWORKS = frozenset(
    "horovod jax keras lightgbm mpi4py mxnet paddle ray sklearn tensorflow torch xgboost".split()  # noqa: SIM905
)
_TRAINERS = (
    "lightning.pytorch.trainer.trainer",
    "pytorch_lightning.trainer.trainer",
    "transformers.trainer",
)


class _TrainerFinder:
    """Has autosave patch a Trainer as soon as its module has run."""

    autosave = None

    def find_spec(self, name, path=None, target=None):
        # type: (str, Any, Any) -> Any
        if name not in _TRAINERS:
            return None
        others = (one for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        spec = next(filter(None, (one.find_spec(name, path, target) for one in others)), None)  # type: Any
        if spec and hasattr(spec.loader, "exec_module"):
            run = spec.loader.exec_module

            def exec_module(module):
                # type: (Any) -> None
                run(module)
                if module.__name__ == name:
                    self.patch(module)

            spec.loader.exec_module = exec_module
        return spec

    def patch(self, module):
        # type: (Any) -> None
        try:
            self.autosave = self.autosave or _load("autosave")
            self.autosave.patch(module)
        except Exception as error:
            sys.stderr.write("trainlaunch: autosave is OFF: " + repr(error) + "\n")


class _Loader:
    """Loads the watcher when it is needed. As a finder on ``sys.meta_path``, it finds nothing."""

    watcher = None
    has_seen_framework = False

    def find_spec(self, name, path=None, target=None):
        # type: (str, object, object) -> None
        # A search for the package itself may only ask whether it is installed.
        if path and not self.has_seen_framework and name.partition(".")[0] in _FRAMEWORKS:
            self.has_seen_framework = True
            self.call("on_framework")

    def excepthook(self, *exception):
        # type: (Any) -> None
        try:
            _EXCEPTHOOK(*exception)
        finally:
            if hasattr(sys, "last_value"):
                self.call("on_uncaught")

    def at_exit(self):
        # type: () -> None
        """Reports an exception that our hook has not seen.

        The program may have replaced ``sys.excepthook``.
        """
        if self.watcher or hasattr(sys, "last_value"):
            self.call("at_exit")

    def call(self, function):
        # type: (str) -> None
        try:
            self.watcher = self.watcher or _load("watcher")
            getattr(self.watcher, function)()
        except Exception:
            pass  # The program must run, whether or not it can be watched.


def _load(module):
    # type: (str) -> Any
    """Imports one of our modules under a private name, and leaves no trace in ``sys.modules``."""
    package, before = "_trainlaunch_inject", set(sys.modules)
    external = sys.modules["_frozen_importlib_external"]
    spec = external.spec_from_file_location(package, os.path.dirname(_SITE) + "/__init__.py")
    try:
        sys.modules["_frozen_importlib"]._load_unlocked(spec)
        return __import__(package + "." + module, fromlist=["*"])
    finally:
        for name in set(sys.modules) - before:
            if name.startswith(package) or name in ("_socket", "faulthandler", "gc"):
                del sys.modules[name]


def _is_plain_python():
    # type: () -> bool
    """Whether this is an ordinary interpreter.

    False in a sub-interpreter, at a prompt, and in another program that embeds Python.
    """
    if "_signal" not in sys.modules or sys.flags.inspect or not getattr(sys, "argv", None):
        return False
    try:
        program = os.readlink("/proc/self/exe")
    except OSError:
        program = sys.executable
    return os.path.basename(program).lower().rstrip("0123456789.dt") in ("python", "pypy")


def _is_program_or_rank():
    # type: () -> bool
    """Reads TRAINLAUNCH_ABOVE, and rewrites it for this Python's children.

    Its first word is "-" if there is no Python above, and otherwise the process id of the nearest
    one, or 0 if that is passive. The other words are the launch variables that it had.
    """
    words = os.environ["TRAINLAUNCH_ABOVE"].split(" ")
    names = [word.partition("=")[0] for word in words[1:]]
    own = [name + "=" + os.environ.get(name, "").replace(" ", "") for name in names]
    is_entry_point = os.environ["TRAINLAUNCH_LAUNCHER"].split(" ")[0] == str(os.getppid())
    runs_a_file = sys.argv[0] not in ("", "-", "-c")
    # A program stays one when it replaces itself.
    is_first = words[0] in ("-", str(os.getpid()))
    is_rank = any(word not in words and not word.endswith("=") for word in own)
    answer = is_rank or (is_first and (runs_a_file or is_entry_point))
    os.environ["TRAINLAUNCH_ABOVE"] = " ".join([str(os.getpid() if answer else 0)] + own)  # noqa: RUF005
    return answer


def _begin():
    # type: () -> None
    had_atexit = "atexit" in sys.modules
    import atexit

    loader = _Loader()
    # The first to be registered is the last to run.
    atexit.register(loader.at_exit)
    # Before Python 3.10, a second import would discard the handlers.
    if sys.version_info >= (3, 10) and not had_atexit:
        del sys.modules["atexit"]
    sys.meta_path.insert(0, loader)
    if "TRAINLAUNCH_AUTOSAVE" in os.environ:
        sys.meta_path.insert(1, _TrainerFinder())
    if "TRAINLAUNCH_TAGGED" in os.environ:
        _load("tags").start_if_new_rank()
    if _is_program_or_rank():
        loader.call("start")
    elif sys.excepthook is _EXCEPTHOOK:
        # Libraries compare the two, to see whether the program has a hook of its own.
        sys.excepthook = sys.__excepthook__ = loader.excepthook


if _SITE + os.sep in sys.path:
    # The .pth file found us, and will do so for this Python's children.
    _paths = [path for path in os.environ.pop("PYTHONPATH", _SITE).split(":") if path != _SITE]
    if _paths:
        os.environ["PYTHONPATH"] = ":".join(_paths)
sys.path[:] = [path for path in sys.path if path.rstrip(os.sep) != _SITE]

_own = sys.modules.pop(__name__)
try:
    # The environment's own, which this one has displaced.
    __import__(__name__)
except ImportError as _error:
    if getattr(_error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _own)

try:
    if sys.version_info >= (3, 8) and _is_plain_python():
        _begin()
except Exception:
    pass  # The program must run, whether or not it can be watched.
