"""How autosave tells a job's trainings apart, and where it turns itself off."""

import importlib.util
from pathlib import Path

import pytest

import trainlaunch.inject
from harness import settings

pytestmark = pytest.mark.quick

# The package itself loads only inside a job.
_SPEC = importlib.util.spec_from_file_location(
    "records", Path(trainlaunch.inject.DIRECTORY, "autosave/records.py")
)
_SPEC.loader.exec_module(records := importlib.util.module_from_spec(_SPEC))


@pytest.mark.parametrize(
    "attempts, folders",
    [
        # A word is a training's arguments, and ends in ! if that finishes. "|" begins a process.
        (["a", "a!", "a"], "1 1 1"),
        (["a", "dated", "dated-again"], "1 1 1"),
        (["a!", "changed"], "1 2"),
        (["a! a", "a! a"], "1 2 1 2"),
        (["a a", "a a"], "1 2 1 2"),
        (["a!|a", "a!|a"], "1 2 1 2"),
        (["a|a"], "1 1"),
        (["a|b", "b|a"], "1 2 2 1"),
        (["a!|b", "b!|c"], "1 2 2 3"),
        (["a!|b", "dated!|dated-too"], "1 2 3 4"),
        (["a", "OTHER-MODEL"], "1 2"),
    ],
)
def test_no_training_gets_anothers_folder(tmp_path, attempts, folders):
    found = []
    for attempt, processes in enumerate(attempts):
        for process in processes.split("|"):
            known = records.Records(records.Places(str(tmp_path), "", (), 0, str(attempt)))
            for word in process.split():
                new = records.TrainingRecord(str(word.isupper()), word.strip("!"), "", str(attempt))
                known.keep(record := known.claim(new)._replace(is_finished=word.endswith("!")))
                found.append(record)
    assert " ".join(str(record.number) for record in found) == folders
    assert len({record.name for record in found}) == len(set(folders.split()))


@pytest.mark.parametrize("version", ["4.20.1", "99.0"])
def test_a_version_that_it_does_not_know_runs_untouched(solo, version):
    files = {
        "t.py": "import transformers.trainer as t; print(t.Trainer().train())",
        "transformers/__init__.py": f"__version__ = {version!r}",
        "transformers/trainer.py": "class Trainer: train = lambda self: 7",
    }
    job = solo(files, settings(autosave=True)).run()
    assert job.printed() == 7
    assert (
        f"autosave is OFF: it knows transformers 4.46 to 5.27, and this is {version}"
        in job.err.text
    )


def test_it_needs_the_watcher(solo):
    job = solo({"t.py": ""}, settings(autosave=True, watch=False))
    assert "Remove watch=false" in job.run().failure
