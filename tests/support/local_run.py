"""Runs `train local` for the tests."""

import subprocess
from pathlib import Path

from harness import PATIENCE, TRAIN, Output, base_variables, write_files

# An ordinary user with a name and a shell, and no privileges. A confined one may not make
# namespaces, as in a default Docker container: the limit is used up by becoming that user.
_AS_USER = """
mount --bind "$0" /etc/passwd
[ "$1" != confined ] || echo 1 > /proc/sys/user/max_user_namespaces
shift
exec unshare --map-user=1 --map-group=1 "$@"
"""


class LocalRun:
    """`train local`, whose `user` is None for ourselves, "ordinary" or "confined"."""

    def __init__(self, directory, *arguments, user=None, variables=None, output="out", **options):
        self.output = Path(directory, output)
        argv = [TRAIN, "local", "--output", self.output, *map(str, arguments)]
        if user:
            write_files(directory, {"passwd": "trainer:x:1:1::/nonexistent:/bin/sh\n"})
            argv = [
                "unshare",
                "-Urm",
                "sh",
                "-ec",
                _AS_USER,
                Path(directory, "passwd"),
                user,
                *argv,
            ]
        options = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "cwd": directory,
            **options,
        }
        env = {**base_variables(), **(variables or {})}
        self.process = subprocess.Popen(argv, env=env, start_new_session=True, **options)
        self.out = self.process.stdout and Output(self.process.stdout)

    @property
    def text(self):
        return self.out.text

    def wait_for(self, text, count=1):
        try:
            self.out.wait_for(text, count)
        except BaseException:
            self.process.kill()
            raise
        return self

    def wait(self):
        try:
            self.status = self.process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            self.process.kill()
            raise AssertionError(f"train local hangs\n{self.text[-4000:]}") from None
        self.out.join()
        return self
