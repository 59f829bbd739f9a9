"""A Python behaves under the launcher as it does without it. CPython's own suites are apart."""

import subprocess
import sysconfig
import textwrap

import pytest

from differential import STUB, both_ways
from harness import FRAMEWORK, settings, write_files

pytestmark = pytest.mark.every_python

PROGRAMS = {
    "its state": """
        import sys
        print(sys.argv, sys.path, sorted(vars(sys.modules["__main__"])), sys.getprofile())
        print(sys.gettrace(), [name for name in sys.modules if "trainlaunch" in name])
        import signal, threading
        print(threading.enumerate()[1:], [signal.getsignal(n) for n in (2, 13, 15, 17)])
        print(signal.pthread_sigmask(0, []), open(__file__).fileno())
    """,
    "an exception": "def f(): raise KeyError('x') from OSError()\nf()",
    "a syntax error": "def f(:",
    "an exit with words": "import sys; sys.exit('no data')",
    "an exit that is caught": """
        import pickle, sys
        try: sys.exit(3)
        except SystemExit as error: print(error.code, pickle.loads(pickle.dumps(error)).args)
    """,
    "an interrupt": "import os, time; os.kill(os.getpid(), 2); time.sleep(9)",
    "the order of its end": """
        import atexit, sys, threading
        class Last:
            def __del__(self): print("freed")
        last = Last()
        atexit.register(print, "exit handler")
        threading.Thread(target=lambda: threading.main_thread().join() or print("thread")).start()
        sys.excepthook = lambda *error: print("hook", error[1], error[2].tb_lineno)
        1/0
    """,
    "a hook that exits": "import sys; sys.excepthook = lambda *_: sys.exit(7); 1/0",
    "an exception in a thread": "import threading; threading.Thread(target=lambda: 1/0).start()",
    "a profiler and a tracer": """
        import sys
        calls = []
        sys.setprofile(lambda frame, event, _: calls.append(event))
        sys.settrace(lambda frame, event, _: calls.append(frame.f_code.co_name))
        (lambda: None)()
        print(calls)
    """,
    "signals that it waits for": """
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGURG, signal.SIGALRM):
            os.kill(os.getpid(), number)
            print(signal.sigwait([number]))
    """,
    "default actions": """
        import os, signal
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGURG)
        os.closerange(3, 1000)
        1/0
    """,
    "another user": "import os; os.setgid(65534); os.setuid(65534); print(os.getuid()); exit(4)",
    "forks": """
        import os, sys, warnings
        # As the manual says, Python 3.12 and later warn of the active watcher's thread.
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        for status in (0, 5):
            if not os.fork():
                print(len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")))
                sys.exit(status)
            print(os.wait()[1])
    """,
    "a pool": """
        import multiprocessing
        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.map(abs, [-1, -2]))
    """,
    "a program that replaces itself": """
        import os, sys
        print(len(sys.argv))
        len(sys.argv) > 2 or os.execv(sys.executable, [sys.executable, *sys.argv, "again"])
    """,
    "a sub-interpreter": """
        try: import _xxsubinterpreters as interpreters
        except ImportError: import _interpreters as interpreters
        other = interpreters.create()
        interpreters.run_string(other, "import sys; print(sys.getprofile(), flush=True)")
        interpreters.destroy(other)
    """,
    "gevent": """
        from gevent import monkey; monkey.patch_all()
        import sklearn, gevent, os, threading, time
        thread = threading.Thread(target=lambda: time.sleep(0.01) or print("thread"))
        thread.start(); thread.join()
        print(gevent.spawn(abs, -1).get(), os.fork() and os.wait()[1])
    """,
    "eventlet": """
        import warnings; warnings.simplefilter("ignore")
        import eventlet; eventlet.monkey_patch()
        import sklearn
        print(eventlet.spawn(abs, -1).wait())
        1/0
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_with_and_without_the_launcher(solo, root, name):
    """As the user's program, as a helper, and as a child that turns out to train."""
    text = textwrap.dedent(PROGRAMS[name])
    late = text if "sklearn" in text else f"import sklearn\n{text}"
    command = f"python t.py; echo $?; {STUB} python t.py; echo $?; {STUB} python late.py"
    alone, watched = both_ways(solo, command, {"t.py": text, "late.py": late, **FRAMEWORK})
    assert watched == alone
    assert "ModuleNotFoundError" not in alone[2]


SECCOMP = """
    import ctypes, platform, struct
    clone, socket = {"x86_64": (56, 41), "aarch64": (220, 198)}[platform.machine()]
    def forbid():
        # It kills the process at clone, clone3 and socket.
        rules = [(0x20, 0, 0, 0), (0x15, 3, 0, clone), (0x15, 2, 0, 435), (0x15, 1, 0, socket)]
        rules += [(0x06, 0, 0, 0x7FFF0000), (0x06, 0, 0, 0x80000000)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
        prctl = ctypes.CDLL(None).prctl
        assert prctl(38, 1, 0, 0, 0) == 0
        assert prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code)), 0, 0) == 0
"""
CHILDREN = {
    "little address space": (
        "import resource\ndef forbid(): resource.setrlimit(resource.RLIMIT_AS, (96 << 20,) * 2)",
        "print(len(bytearray(50 << 20)))",
    ),
    "a seccomp filter": (SECCOMP, "print('ran')"),
    "a user namespace": (
        "forbid = None",
        "import ctypes; print(ctypes.CDLL(None).unshare(1 << 28))",
    ),
}


@pytest.mark.parametrize("ending", ["", "1/0"], ids=["succeeds", "raises"])
@pytest.mark.parametrize("name", CHILDREN)
def test_a_confined_child(solo, name, ending):
    confinement, child = CHILDREN[name]
    start = "import subprocess; print(subprocess.call(['python', 'c.py'], preexec_fn=forbid))"
    files = {"t.py": f"{textwrap.dedent(confinement)}\n{start}", "c.py": f"{child}\n{ending}"}
    alone, watched = both_ways(solo, "python t.py", files)
    assert watched == alone
    assert alone[1].split() in ([said, str(len(ending[:1]))] for said in ("52428800", "ran", "0"))


EMBEDDING = r"""
    #include <Python.h>
    int main(int count, char **words) {
        PyConfig config;
        PyConfig_InitPythonConfig(&config);
        PyConfig_SetBytesArgv(&config, count, words);
        PyConfig_SetBytesString(&config, &config.executable, getenv("PYTHON"));
        Py_InitializeFromConfig(&config);
        PyRun_SimpleString("import sys; print(sys.argv, sys.getprofile())");
        PyRun_SimpleString("print('second')");
        Py_Finalize();
        return 3;
    }
"""


@pytest.mark.oldest_python
def test_a_c_program_that_embeds_python_runs_to_its_end(solo, tmp_path):
    write_files(tmp_path, {"main.c": EMBEDDING})
    # As python3-config gives them, for a shared library or a static one.
    flags = "-L{LIBDIR} -L{LIBPL} -Wl,-rpath,{LIBDIR} -lpython{LDVERSION} {LIBS} {SYSLIBS}"
    library = flags.format(**sysconfig.get_config_vars()).split()
    build = ["cc", "main.c", f"-I{sysconfig.get_path('include')}", *library, "-o", "trainer"]
    subprocess.run(build, cwd=tmp_path, check=True)
    job = solo({"run.sh": f'PYTHON="$(command -v python)" exec {tmp_path}/trainer data.py'}).run()
    assert (job.status, job.out.text) == (3, "['data.py'] None\nsecond\n")


TRACES = """
    import os, sys
    print(len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")))
    print([type(finder).__name__ for finder in sys.meta_path], sys.excepthook)
    print(sys._getframe().f_back)
    raise KeyError("label")
"""


def test_the_watcher_can_be_turned_off(solo):
    alone, watched = both_ways(solo, "python t.py", {"t.py": TRACES})
    assert watched != alone
    alone, unwatched = both_ways(solo, "python t.py", {"t.py": TRACES}, settings(watch=False))
    assert unwatched == alone
    reason = solo({"t.py": TRACES}, settings(watch=False)).run().failure
    assert reason.startswith("algo-1: KeyError: 'label'")
