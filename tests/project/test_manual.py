"""The manual's tables against the code's."""

import re

import pytest
from docutils.core import publish_doctree

import trainlaunch
from harness import EXAMPLES, ROOT
from manual import PAGES, REHEARSED, blocks, commands
from trainlaunch.model.settings import Settings
from trainlaunch.platforms.sagemaker.toolkit import SWITCHES

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("page", sorted(PAGES))
def test_the_page_is_well_formed(page):
    """A broken table would otherwise vanish from the rendered page."""
    publish_doctree(PAGES[page], source_path=page, settings_overrides={"halt_level": 2})


def test_every_setting_is_listed_with_its_default():
    table = PAGES["settings"].partition("Distributions\n")[0]
    start, end = re.search(r"(?m)^=+ (=+) =", table).span(1)
    offset = table.rfind("\n", 0, start) + 1
    rows = (row for row in table.splitlines() if re.match(r"``\w+``  ", row))
    listed = {row.split("``")[1]: row[start - offset : end - offset].strip() for row in rows}
    assert listed == {name: str(default or "") for name, default in vars(Settings()).items()}


def test_every_switch_is_listed_in_order_of_priority():
    assert re.findall(r"``(sagemaker_\w+_enabled)``", PAGES["settings"]) == list(SWITCHES.values())


def test_the_public_api_is_described():
    assert [name for name in trainlaunch.__all__ if f"``{name}" not in PAGES["library"]] == []


def test_every_command_is_of_a_kind_that_some_test_runs():
    """`train` by manual.run_commands, `make` by CI, and the Dockerfiles by tests/images."""
    kinds = r"(\.venv/bin/)?train |make (demo|test) |docker build -f (docker/\w+\.Dockerfile) "
    for command in (command for page in PAGES for command in commands(page)):
        kind = re.match(kinds, command)
        assert kind, command
        assert not kind[3] or (ROOT / kind[3]).exists()


def test_the_costly_pages_have_no_command_that_is_not_rehearsed():
    for page, frameworks in REHEARSED.items():
        typed = [command.split()[:3] for command in commands(page)]
        assert typed == [["train", "local", f"examples/train_{name}.py"] for name in frameworks]


@pytest.mark.parametrize(
    ("page", "language", "file"),
    [("slurm", "sh", "train.sbatch"), ("kubernetes", "yaml", "job.yaml")],
)
def test_a_schedulers_guide_shows_the_file_that_the_tests_run(page, language, file):
    assert blocks(page, language)[0].strip() == (EXAMPLES / "schedulers" / file).read_text().strip()


def test_links_lead_somewhere_and_the_readme_has_every_page():
    for page, text in PAGES.items():
        for target in re.findall(r"<([\w./]+)>`_", text):
            assert (ROOT / ("" if page == "README" else "docs") / target).exists(), (page, target)
    assert {"README", *re.findall(r"<docs/(\w+).rst>", PAGES["README"])} == set(PAGES)
