"""The reason of an install that fails, with the real pip and uv."""

import contextlib
import gzip
import http.server
import os
import re
import socket
import ssl
import subprocess
import sysconfig
import threading
from pathlib import Path

import pytest

from wheels import BUILD_SYSTEM, PROJECT, WHEEL, wheel_bytes

pytestmark = pytest.mark.every_python


@pytest.fixture
def alone(image, tmp_path):
    """As `image`, but uv has no pip beside it, so that its own words are the last."""
    if image.installer == "uv":
        (tmp_path / "shared").unlink()
        (tmp_path / "shared").mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if entry.name != "pip":
                (tmp_path / "shared" / entry.name).symlink_to(entry)
    return image


def cause_of(job):
    return job.failure.splitlines()[0].partition(" failed: ")[2]


def index_at(url):
    variables = {"PIP_NO_INDEX": "0", "PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": url}
    return {**variables, "PIP_RETRIES": "1", "UV_HTTP_RETRIES": "0"}


class Index(http.server.BaseHTTPRequestHandler):
    """The path begins with the status to answer. Its only file is for a future Python."""

    def do_GET(self):
        self.send_response(int(self.path.split("/")[1]))
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(f'<a href="{WHEEL}" data-requires-python="&gt;=4">tiny</a>'.encode())


@contextlib.contextmanager
def index_server(certificate=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Index) as server:
        if certificate:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(certificate)
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def closed_index():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}/simple"


NEEDS_TINY = {"t.py": "", "requirements.txt": "tiny"}


@pytest.mark.parametrize(
    "status, cause",
    [
        (401, r"the package index at 127.0.0.1 refused the credentials \(401"),
        (403, r"the package index at 127.0.0.1 refused the credentials \(403"),
        (503, "the package index at 127.0.0.1 is failing"),
        (200, "the image has the wrong Python: .* >=4|.* does not satisfy Python>=4"),
    ],
    ids=["401", "403", "503", "wrong Python"],
)
def test_an_indexs_answer_is_the_cause(solo, alone, status, cause):
    with index_server() as url:
        assert re.match(cause, cause_of(alone(solo(NEEDS_TINY), **index_at(f"{url}/{status}"))))


def test_an_unreachable_index_is_the_cause(solo, image, closed_index):
    cause = cause_of(image(solo(NEEDS_TINY), **index_at(closed_index)))
    assert re.match(r"the package index.* cannot be reached \(Connection refused\)", cause)


def test_a_failure_of_dns_is_the_cause(solo, alone):
    no_network = "unshare", "--map-root-user", "--net"
    job = alone(solo(NEEDS_TINY), under=no_network, **index_at("https://index.invalid"))
    assert re.match("the package index.* has a name that DNS cannot resolve", cause_of(job))


def test_an_untrusted_certificate_is_the_cause(solo, alone, tmp_path):
    make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    made = subprocess.run([*make.split(), "-keyout", "-"], check=True, capture_output=True)
    (tmp_path / "certificate").write_bytes(made.stdout)
    with index_server(tmp_path / "certificate") as url:
        job = alone(solo(NEEDS_TINY), **index_at(url))
    assert re.match("the package index.* has a certificate that is not trusted", cause_of(job))


def test_a_full_disk_is_the_cause(solo, alone, tmp_path):
    (tmp_path / "wheels" / WHEEL).write_bytes(wheel_bytes(code="#" * 2_000_000))
    (tmp_path / "small").mkdir()
    mount = 'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"'
    under = "unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path / "small"
    place = {"PIP_TARGET" if alone.installer == "pip" else "UV_CACHE_DIR": f"{tmp_path}/small/it"}
    job = alone(solo(NEEDS_TINY), under=under, TMPDIR=f"{tmp_path}/small", **place)
    assert cause_of(job).startswith("the disk is full. ")


EXTENSION = "from setuptools import *; setup(name='mine', ext_modules=[Extension('c', ['c.c'])])"
OWN_BACKEND = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'


@pytest.mark.parametrize(
    "files, cause",
    [
        (
            {"requirements.txt": "tiny==9"},
            "(ERROR: Could not find a|.* there is no) version .*tiny==9",
        ),
        ({"requirements.txt": "tiny==1\nfussy"}, "ERROR: Cannot install .* conflicting|.*tiny>1"),
        (
            {"setup.py": EXTENSION, "c.c": "#include <absent.h>"},
            r"c.c:1:10: fatal error: absent.h.* \(while building mine\)",
        ),
    ],
    ids=["no such version", "conflict", "compiler"],
)
def test_a_fault_in_the_code_is_the_cause(solo, alone, tmp_path, files, cause):
    fussy = wheel_bytes("fussy", "Requires-Dist: tiny>1\n")
    (tmp_path / "wheels/fussy-1-py3-none-any.whl").write_bytes(fussy)
    assert re.match(cause, cause_of(alone(solo({"t.py": "", **files}))))


def dependency(setup, **files):
    own = {f"dep/{name}": text for name, text in files.items()}
    return {"requirements.txt": "./dep", "dep/setup.py": f"import subprocess, sys\n{setup}", **own}


LINKED = EXTENSION.replace("['c.c']", "['c.c'], libraries=['absent']")
WRAPPED = """
try: subprocess.check_call([sys.executable, "-c", "import absent"])
except Exception as error: raise RuntimeError("Error compiling objects for extension") from error
"""


@pytest.mark.parametrize(
    "files, cause",
    [
        ({"requirements.txt": "git+https://127.0.0.1:1/x.git"}, "fatal: unable to access"),
        ({"requirements.txt": "git+ssh://127.0.0.1:1/x.git"}, "ssh: connect to .* refused"),
        (dependency("subprocess.check_call('absent --libs', shell=True)"), ".*absent: .*not found"),
        (dependency(LINKED, **{"c.c": "int x;"}), r"\S*ld: cannot find -labsent"),
        (dependency(WRAPPED), "ModuleNotFoundError: No module named 'absent'"),
        (dependency("sys.exit('Error: pg_config not found.\\nIt is needed.')"), "Error: pg_config"),
        (dependency("sys.exit('CUDA_HOME is not set')"), "CUDA_HOME is not set"),
        (
            dependency("class Unsupported(Exception): pass\nraise Unsupported('no GPU')"),
            r"\S*Unsupported: no GPU",
        ),
    ],
    ids=["git", "ssh", "shell", "linker", "python", "an error line", "last words", "any class"],
)
def test_the_inner_error_of_a_tool_is_the_cause(solo, alone, files, cause):
    assert re.match(cause, cause_of(alone(solo({"t.py": "", **files}))))


def test_a_crash_of_the_installer_itself_is_the_cause(solo, alone):
    job = solo({"t.py": "", "requirements.txt": "./x.tar.gz"})
    (job.base / "code/x.tar.gz").write_bytes(gzip.compress(bytes(range(256)) * 99)[:99])
    assert re.match("EOFError: Compressed file ended|unexpected end of file", cause_of(alone(job)))


def test_an_extra_index_that_is_down_is_not_blamed(solo, image, closed_index):
    variables = {
        **index_at(closed_index),
        "PIP_FIND_LINKS": str(image.packages.parents[3] / "wheels"),
    }
    job = image(solo({"t.py": "", "requirements.txt": "tiny==9"}), **variables)
    assert cause_of(job).startswith(
        "ERROR: Could not find a version that satisfies the requirement tiny==9"
    )


@pytest.mark.parametrize(
    "files, hint",
    [
        ({"pyproject.toml": PROJECT + OWN_BACKEND, "backend.py": "import psutil"}, "does not see"),
        (
            {"setup.py": "import setuptools; setuptools.setup()", "pyproject.toml": BUILD_SYSTEM},
            "fetches its own tools",
        ),
    ],
    ids=["a package of the image", "no index"],
)
def test_build_isolation_gets_a_hint(solo, alone, files, hint):
    job = alone(solo({"t.py": "", **files}), PIP_NO_BUILD_ISOLATION="1")
    assert job.failure.splitlines()[1].startswith(f"Hint: A build {hint}")


def test_an_empty_setup_py_gets_a_hint(solo, alone):
    job = alone(solo({"t.py": "", "setup.py": ""}))
    assert job.failure.splitlines()[1].startswith("Hint: A setup.py must call setup()")


@pytest.mark.parametrize(
    "project, isolation, warning",
    [
        (PROJECT + 'requires-python = ">=4"', "0", "Python"),
        (PROJECT, "1", "setuptools"),
        (PROJECT.replace('"tiny"', '"absent"'), "1", "absent"),
    ],
    ids=["newer Python", "no index for the build", "nor for a dependency"],
)
def test_a_script_runs_though_its_pyproject_cannot_be_installed(
    solo, image, project, isolation, warning
):
    script = "import importlib.util as u; print(int(bool(u.find_spec('tiny'))))"
    job = solo({"t.py": script, "pyproject.toml": BUILD_SYSTEM + project})
    image(job, retried=True, PIP_NO_BUILD_ISOLATION=isolation)
    assert job.printed() == ("tiny" in project)
    assert re.search(
        f"warning: The (code cannot be installed|script runs without).*{warning}", job.err.text
    )


def test_a_module_that_only_the_install_would_bring_fails_with_it(solo):
    files = {"src/mine/t.py": "", "pyproject.toml": BUILD_SYSTEM + PROJECT}
    job = solo(files, {"sagemaker_program": "mine.t"}).run({"PIP_NO_BUILD_ISOLATION": "1"})
    assert "the requirement setuptools" in cause_of(job)
