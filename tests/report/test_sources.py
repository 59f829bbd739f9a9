"""`train report` finds a job's reports wherever they are, and says what it cannot read."""

import gzip
import json
import shutil
import tarfile
import uuid

import pytest

import descriptions
from reports import STORED, files_in, packed, save, stored, train_report

FILES = files_in(STORED)
HEADLINE = "The job failed after 1 restart: algo-2: no output for 6 s (hang_timeout)"


@pytest.fixture(scope="module")
def summary():
    text = train_report(STORED).stdout
    assert text.startswith(HEADLINE)
    return text


def under(folder, files=FILES):
    return {f"{folder}{name}": content for name, content in files.items()}


@pytest.mark.parametrize(
    "folder", ["output/data/trainlaunch", "data/trainlaunch", "output/output/trainlaunch", "."]
)
def test_a_folder(summary, tmp_path, folder):
    shutil.copytree(STORED / "trainlaunch", tmp_path / "Job [1]" / folder)
    assert train_report("Job [1]/", cwd=tmp_path).stdout == summary


@pytest.mark.parametrize(
    "archive",
    [
        packed({"weights.bin": b"\0" * 100_000, **FILES}),
        packed(under("./")),
        packed(FILES, "w"),
        packed({"trainlaunch/._algo-1.json": b"\0\5\x16\7", **FILES}),
    ],
    ids=["plain", "with dots", "unzipped by a browser", "repacked on macOS"],
)
def test_an_archive(summary, tmp_path, archive):
    (tmp_path / "output.tar.gz").write_bytes(archive)
    assert train_report(tmp_path / "output.tar.gz").stdout == summary
    assert train_report(tmp_path).stdout == summary
    assert list(files_in(tmp_path)) == ["output.tar.gz"]


def test_an_archive_is_read_no_further_than_the_last_report(summary, tmp_path):
    whole = gzip.decompress(packed({**FILES, "large.bin": b"x" * 1_000_000}))
    (path := tmp_path / "output.tar").write_bytes(whole[:500_000])
    assert train_report(path).stdout == summary


def test_a_link_in_an_archive_is_not_followed(tmp_path):
    link = tarfile.TarInfo("trainlaunch/algo-1.json")
    link.type, link.linkname = tarfile.SYMTYPE, str(STORED / link.name)
    (path := tmp_path / "output.tar.gz").write_bytes(packed({**FILES, link.name: link}))
    assert "There is no report from algo-1." in train_report(path).stdout


@pytest.mark.parametrize(
    "content, cause",
    [(packed(FILES)[:300], "is cut short"), (b"some text\n" * 100, "no tar archive")],
    ids=["cut short", "text"],
)
def test_a_damaged_archive(tmp_path, content, cause):
    (path := tmp_path / "output.tar.gz").write_bytes(content)
    message = train_report(path, status=1).stderr
    assert f"There is no readable report in {path}" in message and cause in message


def changed(**values):
    return json.dumps({**stored("algo-1"), **values}).encode()


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "is empty"),
        (changed()[:1000], "is cut short or is not JSON"),
        (b"[]", "is no report"),
        (changed(format_version=2), "has format version 2"),
        (changed(attempts="none"), "is damaged"),
        (changed(start=float("nan")), "is no time"),
        (changed(host="algo-9"), "is not among its hosts"),
    ],
    ids=["empty", "cut short", "a list", "newer", "wrong type", "NaN", "wrong host"],
)
def test_one_bad_report_leaves_the_others(tmp_path, content, cause):
    (save(tmp_path, stored("algo-2")) / "trainlaunch/algo-1.json").write_bytes(content)
    text = train_report(tmp_path).stdout
    assert text.startswith(HEADLINE)
    (warning,) = (line for line in text.splitlines() if line.startswith("Warning: algo-1.json"))
    assert cause in warning


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_an_editor_has_saved(summary, tmp_path, encoding):
    text = json.dumps({**stored("algo-1"), "a_later_key": 1}, indent=4).replace("\n", "\r\n")
    (save(tmp_path, stored("algo-2")) / "trainlaunch/algo-1.json").write_bytes(
        text.encode(encoding)
    )
    assert train_report(tmp_path).stdout == summary


def test_an_earlier_jobs_report_is_left_out(tmp_path):
    earlier = {**stored("algo-1"), "job_name": "earlier", "end": 1.7e9}
    text = train_report(save(tmp_path, earlier, stored("algo-2"))).stdout
    assert "are of another job, and are left out: algo-1." in text
    assert "test-job: 2 hosts" in text


def test_nothing_to_show(tmp_path):
    assert "report=false" in train_report(tmp_path, status=1).stderr
    assert "is no file or folder here" in train_report(tmp_path / "absent", status=1).stderr


@pytest.fixture
def put(s3):
    """Puts objects under a new prefix, and returns its address."""

    def put(objects):
        prefix = uuid.uuid4().hex
        for key, body in objects.items():
            s3.put_object(Bucket="bucket", Key=f"{prefix}/{key}", Body=body)
        return f"s3://bucket/{prefix}"

    return put


def test_s3(summary, s3, put):
    uri = put({"packed/output/output.tar.gz": packed(FILES), **under("loose/output/output/")})
    for path in ("packed/output/output.tar.gz", "packed", "loose/"):
        assert train_report(f"{uri}/{path}", variables=s3.variables).stdout == summary
    refused = train_report("s3://no-such-bucket/job", status=1, variables=s3.variables)
    assert "s3://no-such-bucket/job" in refused.stderr and "Traceback" not in refused.stderr


@pytest.fixture
def by_name(s3, put, api, cloudwatch):
    def by_name(objects, *arguments, status=0, output=None, **described):
        output = {"S3OutputPath": put(under("the-job/output/", objects)), **(output or {})}
        api.known["the-job"] = descriptions.job(
            algorithm={"MetricDefinitions": [{"Name": "loss", "Regex": r"loss=(\S+)"}]},
            **{"TrainingJobStatus": "Failed", "OutputDataConfig": output, **described},
        )
        variables = {**s3.variables, **cloudwatch.variables, "AWS_ENDPOINT_URL_SAGEMAKER": api.url}
        return train_report("the-job", *arguments, status=status, variables=variables)

    return by_name


def test_a_name_with_the_jobs_own_metrics(by_name, api, tmp_path):
    (log := tmp_path / "job.log").write_text("loss=3\nloss=0.5\n")
    text = by_name({"output.tar.gz": packed(FILES)}, "--log", log).stdout
    assert text.startswith(HEADLINE) and "\nSageMaker's status is Failed.\n" in text
    assert text.split()[-7:] == ["loss", "0.5", "the", "last", "of", "2", "values"]
    assert api.requests == ["SageMaker.DescribeTrainingJob"]


def test_a_name_whose_output_is_not_compressed(by_name):
    text = by_name(under("output/"), output={"CompressionType": "NONE"}).stdout
    assert text.startswith(HEADLINE)


def test_a_name_without_output(by_name):
    assert "There is no log" in by_name({}, status=1, TrainingJobStatus="InProgress").stderr
    assert "CapacityError" in by_name({}, status=1, FailureReason="CapacityError").stderr
