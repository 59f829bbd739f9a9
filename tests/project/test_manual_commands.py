"""The manual's commands and scripts. The frameworks' tests run the commands of their own pages."""

import re

from harness import EXAMPLES, write_files
from local_run import LocalRun
from manual import PAGES, blocks, run_commands


def test_commands(tmp_path):
    run_commands("core", tmp_path)


def test_scripts(tmp_path):
    scripts = [
        text
        for page in PAGES
        for text in blocks(page, "python")
        if not re.search(r"sagemaker|attach|\(\.\.\.|main\(|\(Platform\)", text)
    ]
    assert len(scripts) == 4
    for script in scripts:
        write_files(tmp_path, {"code/t.py": script})
        run = LocalRun(
            tmp_path, "code/t.py", "--channel", f"train={EXAMPLES}/data", "--", "--epochs", 2
        ).wait()
        assert run.status == 0, run.text
