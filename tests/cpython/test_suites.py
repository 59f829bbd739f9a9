"""CPython's own tests give the same results under the launcher as without it."""

import pytest

from differential import both_ways

SUITES = """
    atexit audit builtin capi cmd_line cmd_line_script code_module cprofile embed exceptions
    faulthandler fork1 importlib.test_api pdb runpy signal site sys sys_setprofile sys_settrace thread
    importlib.test_threaded_import threading threading_local threadsignals traceback wait3 wait4 warnings
"""
RUN = """
    import sys, unittest
    result = unittest.main(f"test.test_{sys.argv[1]}", argv=["t"], exit=False).result
    print("RESULT", result.testsRun, "run")
    for test, _ in result.failures + result.errors: print("RESULT", test.id())
"""


@pytest.mark.parametrize("suite", SUITES.split())
def test_with_and_without_the_launcher(solo, suite):
    """The suite's own Python is watched as a program, and the many that it starts as helpers."""
    alone, watched = (
        (status, [line for line in out.splitlines() if line.startswith("RESULT")])
        for status, out, _ in both_ways(solo, f"python run.py {suite}", {"run.py": RUN})
    )
    assert alone[0] == "0\n"
    assert alone[1][0] != "RESULT 0 run"
    assert watched == alone
