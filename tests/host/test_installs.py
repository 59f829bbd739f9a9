"""Requirements and packages, with the real pip and uv."""

import contextlib
import hashlib
import http.server
import io
import json
import os
import re
import socket
import ssl
import subprocess
import sysconfig
import threading
import venv
import zipfile
from base64 import b64encode
from pathlib import Path

import psutil
import pytest

from harness import CACHE, base_variables, write_files

WHEEL = "tiny-1-py3-none-any.whl"
USES_TINY = {"t.py": "import tiny; print(tiny.ANSWER)"}
BUILD_SYSTEM = (
    '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'
)
PROJECT = '[project]\nname = "mine"\nversion = "3"\ndependencies = ["tiny"]\n'


def wheel_bytes(name="tiny", metadata="", code="ANSWER = 42"):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as wheel:
        wheel.writestr(f"{name}.py", code)
        wheel.writestr(
            f"{name}-1.dist-info/METADATA",
            f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{metadata}",
        )
        wheel.writestr(
            f"{name}-1.dist-info/WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        )
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")
    return data.getvalue()


@pytest.fixture(params=["pip", "uv"])
def image(request, tmp_path, program):
    """Runs jobs in an environment of their own, which finds the wheel `tiny` in a folder."""
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv/bin/python"
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (tmp_path / "shared").symlink_to(sysconfig.get_path("purelib"))
    write_files(packages, {"shared.pth": str(tmp_path / "shared")})
    write_files(tmp_path, {"pip.conf": f"[global]\nfind-links = {tmp_path}/wheels /nowhere"})
    (tmp_path / "wheels").mkdir()
    (tmp_path / "wheels" / WHEEL).write_bytes(wheel_bytes())
    if request.param == "uv":
        python.with_name("uv").symlink_to(program(CACHE / "programs/uv/bin/uv"))

    def run(job, retried=False, under=(), **variables):
        own = {"PIP_CONFIG_FILE": str(tmp_path / "pip.conf"), "HOME": str(tmp_path)}
        path = {"PATH": base_variables(python)["PATH"]}
        job.run({**own, **path, **variables}, [*under, python, "-m", "trainlaunch"])
        # Or pip's second try would hide every fault in how we call uv.
        assert job.status or retried or "pip gets a try" not in job.err.text, job.err.text
        return job

    run.installer, run.packages = request.param, packages
    return run


@pytest.mark.parametrize(
    "entry",
    [{}, {"run.sh": "python t.py"}, {"tool": "#!/usr/bin/env python\nimport t"}],
    ids=["script", "shell", "executable"],
)
def test_requirements_for_every_kind_of_entry_point(solo, image, entry):
    assert image(solo({**entry, **USES_TINY, "requirements.txt": "tiny"})).printed() == 42
    assert (image.packages / "tiny-1.dist-info/INSTALLER").read_text().strip() == image.installer


@pytest.mark.parametrize(
    "description",
    [
        {"pyproject.toml": BUILD_SYSTEM + PROJECT},
        {"pyproject.toml": PROJECT},
        {
            "setup.py": "import setuptools; setuptools.setup(name='mine', version='3', install_requires=['tiny'])"
        },
    ],
    ids=["pyproject", "no build-system", "setup.py"],
)
def test_a_package_is_installed_and_has_relative_imports(solo, image, description):
    script = "from . import part\nfrom importlib.metadata import version\nprint([part.ANSWER, int(version('mine'))])"
    files = {"pkg/t.py": script, "pkg/part.py": "from tiny import ANSWER", "pkg/__init__.py": ""}
    assert image(solo({**files, **description})).printed() == [42, 3]


@pytest.mark.parametrize("table", ["", BUILD_SYSTEM], ids=["no build-system", "build-system"])
def test_loose_files_beside_a_pyproject_get_its_dependencies(solo, image, table):
    job = image(
        solo({**USES_TINY, "one.py": "", "two.py": "", "pyproject.toml": table + PROJECT}),
        retried=True,
    )
    assert job.printed() == 42
    assert "only its dependencies are installed" in job.err.text


@pytest.mark.parametrize("forbidden, compiled", [("", 0), ("1", 1)])
def test_bytecode_is_compiled_ahead_only_if_python_may_not_cache_it(
    solo, image, forbidden, compiled
):
    job = image(solo({"t.py": "", "requirements.txt": "tiny"}), PYTHONDONTWRITEBYTECODE=forbidden)
    assert job.status == 0, job.err.text
    assert len(list(image.packages.glob("__pycache__/tiny.*"))) == compiled


def test_the_setting_names_another_file_or_none(solo, image):
    files = {**USES_TINY, "requirements.txt": "absent", "env/train.txt": "tiny"}

    def run(setting):
        return image(solo(files, {"sagemaker_launcher_requirements": setting}))

    assert "ModuleNotFoundError" in run("none").failure
    assert "names other.txt, which is not in" in run("other.txt").failure
    assert run("env/train.txt").printed() == 42


def test_requirements_that_are_met_need_no_index(solo):
    text = "\ufeffpytest>=1  # why\r\n\r\n--no-index\r\nabsent; python_version < '3'"
    assert solo({"t.py": "print(1)", "requirements.txt": text}).run().printed() == 1


@pytest.mark.parametrize(
    "files, step, words",
    [
        ({"requirements.txt": "no-such-thing"}, "requirements.txt", "no-such-thing"),
        (
            {"requirements.txt": "tiny", "setup.py": "raise KeyError('my build')"},
            "the package",
            "my build",
        ),
    ],
)
def test_a_failed_install_names_its_step(solo, image, files, step, words):
    reason = image(solo({"t.py": "", **files})).failure
    assert reason.startswith(f"algo-1: installing {step} failed: ")
    assert words in reason


def test_the_warm_pool_cache_is_used_if_it_is_there(solo, image, tmp_path):
    setup = """
        import os, setuptools
        open(os.environ["SEEN"], "w").write(os.environ.get("PIP_CACHE_DIR", "") + os.environ.get("UV_CACHE_DIR", ""))
        setuptools.setup(name="mine", py_modules=[])
    """
    for cache, expected in ((tmp_path / "absent", ""), (tmp_path, f"{tmp_path}/pip{tmp_path}/uv")):
        variables = {
            "SAGEMAKER_MANAGED_WARMPOOL_CACHE_DIRECTORY": str(cache),
            "SEEN": f"{tmp_path}/seen",
        }
        assert image(solo({"t.py": "", "setup.py": setup}), **variables).status == 0
        assert (tmp_path / "seen").read_text() == expected


class CodeArtifact(http.server.BaseHTTPRequestHandler):
    """A stand-in for the service's two calls, and for an index that wants the token."""

    def do_GET(self):
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                self.server.command_lines += process.cmdline()
        if self.path.startswith("/v1/"):
            endpoint = f"http://127.0.0.1:{self.server.server_port}/pypi/repo/"
            body = json.dumps(
                {"authorizationToken": "hush/hush", "repositoryEndpoint": endpoint}
            ).encode()
        elif self.headers["Authorization"] != "Basic " + b64encode(b"aws:hush/hush").decode():
            return self.send_error(401)
        elif self.path.endswith(".whl"):
            body = wheel_bytes()
        elif "tiny" in self.path:
            body = f'<a href="{WHEEL}">tiny</a>'.encode()
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_POST = do_HEAD = do_GET


def test_codeartifact_serves_every_install_and_its_token_shows_nowhere(solo, image):
    backend = f"""
        import shutil, tiny
        def build_wheel(folder, *_, **__):
            return shutil.copy("{WHEEL}", folder).rpartition("/")[2]
    """
    built = {
        "pyproject.toml": '[project]\nname = "tiny"\nversion = "1"\n[build-system]\nrequires = ["tiny"]\n'
        'build-backend = "backend"\nbackend-path = ["."]',
        "backend.py": backend,
    }
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), CodeArtifact) as server:
        server.command_lines = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {
            "CA_REPOSITORY_ARN": "arn:aws:codeartifact:eu-west-1:123456789012:repository/domain/repo",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "AWS_ACCESS_KEY_ID": "only-for-tests",
            "AWS_SECRET_ACCESS_KEY": "only-for-tests",
            "PIP_NO_INDEX": "0",
            "PIP_NO_BUILD_ISOLATION": "1",
            "PIP_CONFIG_FILE": os.devnull,
        }
        package = solo({**USES_TINY, **built})
        (package.base / "code" / WHEEL).write_bytes(wheel_bytes())
        jobs = [solo({**USES_TINY, "requirements.txt": name}) for name in ("other", "tiny")]
        bad, good, package = (image(job, **variables) for job in (*jobs, package))
        server.shutdown()
    assert (good.printed(), package.printed()) == (42, 42)
    said = [bad.failure, *(job.err.text + job.out.text for job in (bad, good, package))]
    assert "install" in server.command_lines
    assert "hush" not in " ".join(said + server.command_lines)


def test_a_package_beside_hashed_requirements(solo, image):
    digest = hashlib.sha256((image.packages.parents[3] / "wheels" / WHEEL).read_bytes()).hexdigest()
    files = {
        "pyproject.toml": BUILD_SYSTEM + PROJECT,
        "requirements.txt": f"tiny==1 --hash=sha256:{digest}",
    }
    assert image(solo({**USES_TINY, **files})).printed() == 42


def test_a_package_that_cannot_be_built_can_be_left_out(solo):
    files = {
        "t.py": "print(1)",
        "pyproject.toml": PROJECT + '[build-system]\nrequires = []\nbuild-backend = "absent"',
    }
    assert "sagemaker_launcher_install_package" in solo(files).run().failure
    assert solo(files, {"sagemaker_launcher_install_package": False}).run().printed() == 1


def test_what_only_pip_accepts_or_does(solo, image, tmp_path):
    write_files(tmp_path, {"index/tiny/index.html": f'<a href="../../wheels/{WHEEL}">tiny</a>'})
    files = {**USES_TINY, "requirements.txt": f"--index-url file://{tmp_path}/index\ntiny"}
    other = {
        "PIP_NO_INDEX": "0",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": f"file://{tmp_path}",
    }
    assert image(solo(files), **other).printed() == 42
    fussy = {
        "t.py": "",
        "requirements.txt": "-r more.txt",
        "more.txt": "tiny",
        "uv.toml": 'required-version = "==0.1"',
    }
    assert image(solo(fussy), retried=True).status == 0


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
