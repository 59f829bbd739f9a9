"""The script's arguments and SM_* variables, against sagemaker-training 5.1.4 itself."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import SCRIPTS, SoloJob, base_variables, write_files
from planning import script_arguments, script_variables
from trainlaunch import Environment
from trainlaunch.platforms.sagemaker.toolkit import SWITCHES

text = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=12)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3),
    max_leaves=5,
)


def spelt_canonically(raw):
    """Other spellings of a number are a deliberate difference, tested apart."""
    try:
        value = json.loads(raw)
    except ValueError:
        return True
    return type(value) not in (int, float) or str(value) == raw == json.dumps(value)


# As the framework estimators, the generic estimator and the raw API send them.
raw_values = (values.map(json.dumps) | values.map(str) | text).filter(spelt_canonically)
names = st.from_regex(r"[a-zA-Zé_][a-z0-9._-]{0,6}", fullmatch=True)
known = {
    "sagemaker_program": st.sampled_from(['"train.py"', "bin/run.sh", "a.py.py"]),
    "sagemaker_submit_directory": st.sampled_from(['"s3://b/code.tar.gz"', "/opt/src"]),
    "sagemaker_container_log_level": st.sampled_from(["10", "30"]),
    "sagemaker_job_name": st.just('"job"'),
    "sagemaker_s3_output": st.just("s3://b/out"),
    "sagemaker_enable_cloudwatch_metrics": st.just("false"),
    "sagemaker_estimator_module": raw_values,
    "sagemaker_mpi_custom_mpi_options": raw_values,
    "_tuning_objective_metric": raw_values,
    "default_user_module_name": raw_values,
    "mp_parameters": raw_values,
    **{switch: st.sampled_from(["true", "false", "false"]) for switch in SWITCHES.values()},
}
channel = st.fixed_dictionaries(
    {
        "TrainingInputMode": st.sampled_from(["File", "FastFile", "Pipe"]),
        "S3DistributionType": st.sampled_from(["FullyReplicated", "ShardedByS3Key"]),
        "RecordWrapperType": st.sampled_from(["None", "RecordIO"]),
    },
    optional={"ContentType": text},
)


@st.composite
def jobs(draw):
    hosts = sorted(f"algo-{n}" for n in range(1, draw(st.integers(1, 12)) + 1))
    optional = {
        "network_interface_name": st.just("ens5"),
        "current_instance_type": st.sampled_from(["ml.c5.xlarge", "ml.p4d.24xlarge"]),
        "topology": st.sampled_from([None, [], [{"hostName": "algo-1", "capacityUnitId": "u"}]]),
    }
    resources = draw(
        st.fixed_dictionaries({"current_host": st.sampled_from(hosts)}, optional=optional)
    )
    resources["hosts"] = hosts
    hyperparameters = draw(st.dictionaries(names, raw_values, max_size=6))
    hyperparameters.update(
        draw(st.fixed_dictionaries({"sagemaker_region": st.just("eu-west-1")}, optional=known))
    )
    if draw(st.booleans()):
        groups = {}
        for host in draw(st.permutations(hosts)):
            groups.setdefault(draw(st.sampled_from(["gpu", "data", "a"])), []).append(host)
        resources["current_group_name"] = next(
            g for g in groups if resources["current_host"] in groups[g]
        )
        resources["instance_groups"] = [
            {"instance_group_name": name, "instance_type": "ml.m5.large", "hosts": members}
            for name, members in groups.items()
        ]
        if chosen := draw(st.lists(st.sampled_from(sorted(groups)), unique=True)):
            hyperparameters["sagemaker_distribution_instance_groups"] = json.dumps(chosen)
    variables = {
        "TRAINING_JOB_NAME": st.just("the-job"),
        "SAGEMAKER_PROGRAM": st.just("from_variable.py"),
        "SAGEMAKER_TRAINING_MODULE": st.just("container:main"),
        "SM_HP_MP_PARAMETERS": st.sampled_from(["{}", '{"partitions":2}']),
    }
    channels = draw(
        st.dictionaries(st.from_regex(r"[A-Za-z0-9._-]{1,8}", fullmatch=True), channel, max_size=3)
    )
    return hyperparameters, resources, channels, draw(st.fixed_dictionaries({}, optional=variables))


def without_aliases(ours, theirs):
    aliases = {name.replace("-", "_").replace(".", "_") for name in theirs} - set(theirs)
    return {
        name: value
        for name, value in ours.items()
        if name.startswith("SM_") and name not in aliases
    }


def test_generated_jobs(original, tmp_path):
    clean = {**base_variables(), "SAGEMAKER_BASE_DIR": str(tmp_path)}
    del clean["TRAINING_JOB_NAME"]
    SoloJob(tmp_path)

    def start(python):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(
            [python, SCRIPTS / "describe_jobs.py"], env=clean, text=True, **pipes
        )

    def ask(process, variables):
        print(json.dumps(variables), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    with start(original / "python") as theirs, start(sys.executable) as our_layer:

        @settings(max_examples=300)
        @given(jobs())
        def compare(job):
            *configs, variables = job
            SoloJob(tmp_path, None, *configs)
            expected, env = ask(theirs, variables), Environment.load({**clean, **variables})
            core = {"args": script_arguments(env), "env": script_variables(env)}
            assert core["env"].pop("SM_CHECKPOINT_DIR") == f"{tmp_path}/checkpoints"
            for found in (core, ask(our_layer, variables)):
                assert found["args"] == expected["args"]
                assert without_aliases(found["env"], expected["env"]) == expected["env"]

        compare()


@pytest.mark.parametrize("program", ["report.py", "report.sh"])
def test_what_a_real_script_receives(original, solo, tmp_path, program):
    files = {
        "report.py": "import json, os, sys; print('RECORD', json.dumps([sys.argv, os.getcwd(), dict(os.environ)]))",
        "report.sh": f'#!/bin/bash\nexec {sys.executable} report.py "$@"',
    }
    tools = {
        "nvidia-smi": "#!/bin/sh\necho 'GPU 0: A'; echo '  MIG 1g'; echo 'GPU 1: B'",
        "neuron-ls": """#!/bin/sh\necho '[{"nc_count": 2}, {"nc_count": 2}]'""",
        "smddprun": "#!/bin/sh",
    }
    write_files(tmp_path / "bin", tools)
    hyperparameters = {
        "sagemaker_program": program,
        "text": "a 'b' $c",
        "n": 1,
        "none": None,
        "d": {"b": [1], "a": "x"},
    }
    hyperparameters.update(sagemaker_job_name="job", sagemaker_region="eu-west-1")
    resources = {"current_host": "localhost", "hosts": ["localhost"]}
    job = solo(files, hyperparameters, resources, {"train": {"TrainingInputMode": "File"}})
    path = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin"}
    seen = []
    for run in (lambda: job.run(path), lambda: job.run(path, [original / "train"])):
        argv, cwd, env = json.loads(run().out.text.partition("RECORD ")[2].splitlines()[0])
        seen.append(
            [
                argv,
                cwd,
                {n: v for n, v in env.items() if n.startswith(("SM_", "SAGEMAKER_", "CURRENT_"))},
            ]
        )
    assert seen[0][2].pop("SM_RESTART_COUNT") == "0"
    assert seen[0][2].pop("SM_CHECKPOINT_DIR") == f"{job.base}/checkpoints"
    assert seen[0] == seen[1]
    assert (seen[0][2]["SM_NUM_GPUS"], seen[0][2]["SM_NUM_NEURONS"]) == ("2", "4")
