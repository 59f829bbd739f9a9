"""Every public name of the original is ours too, or the manual says why not."""

import json
import re
import sys

from harness import ROOT, SCRIPTS


def test_each_difference_is_in_the_manual(original, solo):
    job = solo()
    theirs, ours = (
        json.loads(job.run(argv=[python, SCRIPTS / "list_names.py"]).out.text)
        for python in (original / "python", sys.executable)
    )
    assert len(theirs) > 250
    different = {name for name in theirs if ours.get(name) != theirs[name]}
    # A class that is missing as a whole stands for its members.
    different = {name for name in different if name.rpartition(".")[0] not in different}
    manual = (ROOT / "docs/migration.rst").read_text()
    row = manual.partition("These internal names are absent")[2].partition("\n\n")[0]
    listed = re.findall(r"``([\w.*]+)``", row)
    matched = {
        pattern: {n for n in different if re.fullmatch(pattern.replace("*", r"\w+"), n)}
        for pattern in listed
    }
    assert different - set().union(*matched.values()) == set()
    assert [pattern for pattern in listed if not matched[pattern]] == []
