"""Requirements and packages, with the real pip and uv."""

import contextlib
import hashlib
import http.server
import json
import os
import subprocess
import threading
from base64 import b64encode

import psutil
import pytest

from harness import PATIENCE, base_variables, write_files
from wheels import BUILD_SYSTEM, PROJECT, USES_TINY, WHEEL, wheel_bytes

pytestmark = pytest.mark.oldest_python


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


def test_an_install_compiles_nothing(solo, image):
    assert image(solo({"t.py": "", "requirements.txt": "tiny"})).status == 0
    assert not list(image.packages.glob("__pycache__/tiny.*"))


def test_in_the_newest_images_the_installer_is_the_same_and_compiles_beside_the_script(solo, image):
    """They have lib64 on the path as a link to lib, and forbid Python to cache bytecode."""
    twin = str(image.packages).replace("/venv/lib/", "/venv/lib64/")
    write_files(image.packages, {"lib64.pth": twin})
    script = f"""
        import glob, sys, time
        assert {twin!r} in sys.path
        while not glob.glob("{twin}/__pycache__/tiny.*.pyc"):
            time.sleep(0.02)
    """
    job = image(solo({"t.py": script, "requirements.txt": "tiny"}), PYTHONDONTWRITEBYTECODE="1")
    assert job.status == 0, job.err.text
    assert (image.packages / "tiny-1.dist-info/INSTALLER").read_text().strip() == image.installer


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


def test_hosts_of_train_run_install_on_request_and_take_turns(image, tmp_path):
    """Two builds at once would fail. The requirements bring the program."""
    build = """
        import os, time, setuptools
        os.mkdir("building")
        time.sleep(0.3)
        os.rmdir("building")
        setuptools.setup(name="mine", py_modules=[])
    """
    write_files(tmp_path / "code", {"setup.py": build, "requirements.txt": "tiny"})
    python = tmp_path / "venv/bin/python"
    words = "-m trainlaunch run tiny --distribution direct --hosts 2 --leader localhost"
    asked = "--set requirements=requirements.txt --set install_package=true --host-index"
    variables = {
        **base_variables(python),
        "PIP_CONFIG_FILE": str(tmp_path / "pip.conf"),
        "HOME": str(tmp_path),
    }
    hosts = [
        subprocess.Popen(
            [python, *words.split(), *asked.split(), index], env=variables, cwd=tmp_path / "code"
        )
        for index in "01"
    ]
    assert [host.wait(PATIENCE) for host in hosts] == [0, 0]
    assert list(image.packages.glob("mine-*"))
