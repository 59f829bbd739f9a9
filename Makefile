# Every target does its own set-up, and says what it installs.

export TRAINLAUNCH_CACHE ?= $(HOME)/.cache/trainlaunch
export AWS_EC2_METADATA_DISABLED = true

PYTHON ?= python3
SEED ?= 2
TOX = $(TRAINLAUNCH_CACHE)/runner/bin/tox
ENVS = $(TRAINLAUNCH_CACHE)/tox

MPI_PACKAGES = iproute2 openmpi-bin openssh-client openssh-server python3-venv util-linux
# For the two libraries that are preloaded into jobs.
BUILD_PACKAGES = gcc python3-dev
# Slurm's own are only unpacked, so that no service is installed. The libraries are what they need.
SLURM_PACKAGES = liblua5.1-0 libmunge2 munge slurm-client slurm-wlm-basic-plugins slurmctld slurmd
SLURM_LIBRARIES = libhwloc15 libnuma1 libreadline8
IMAGE_PACKAGES = buildah iptables mmdebstrap netavark podman runc
SUITE_PACKAGE = libpython$(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')-testsuite
BROWSER_PACKAGES = chromium-headless-shell fonts-dejavu-core

# The environments of tox.ini that `make test` leaves out, with a framework or an SDK and without.
FRAMEWORKS = sdk2,sdk3,mxnet,torch,tensorflow,tensorflow215
OTHERS = oldest,newest,images,cpython
# One pip uses one core, so environments are installed side by side first.
INSTALL = $(TOX) run-parallel --parallel 3 --parallel-no-spinner --notest --skip-pkg-install -e

.PHONY: demo check test test-smoke test-all lint images chaos findings benchmarks
.PHONY: check-setup test-setup frameworks-setup

demo:
	@scripts/install-packages $(MPI_PACKAGES)
	@echo "Installing trainlaunch, mpi4py and numpy in .venv"
	@test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	@.venv/bin/pip install --quiet . mpi4py numpy
	@rm -rf demo-output
	.venv/bin/train local examples/train_mpi.py --hosts 2 --distribution mpi \
		--processes-per-host 2 --channel train=examples/data --output demo-output

check: check-setup
	$(TOX) -e lint,core -- -m "quick and not thorough" -k "not (openmpi5 or mpich)"

test: test-setup
	$(TOX) -e lint,demo,original,core

test-smoke: frameworks-setup
	$(TOX) -e original,stock,report
	PYTEST_ADDOPTS="-m smoke" $(TOX) -e $(FRAMEWORKS)

test-all: test frameworks-setup
	@scripts/install-kubernetes
	@scripts/install-packages $(IMAGE_PACKAGES)
	@$(PYTHON) -c 'import test.test_atexit' 2> /dev/null || scripts/install-packages $(SUITE_PACKAGE)
	$(TOX) -e stock,report,$(FRAMEWORKS),$(OTHERS)

lint: $(TOX)
	$(TOX) -e lint

images: test-setup
	@scripts/install-packages $(IMAGE_PACKAGES)
	$(TOX) -e images -- --all-images

chaos: test-setup
	$(TOX) -e torch -- --version
	$(ENVS)/torch/bin/python tests/support/chaos.py 200
	$(ENVS)/torch/bin/python tests/support/trees.py 200
	TRAINLAUNCH_PATIENCE=240 $(ENVS)/torch/bin/python tests/support/interruptions.py 25

findings: test-setup
	$(TOX) -e torch -- --version
	TRAINLAUNCH_PATIENCE=240 $(ENVS)/torch/bin/python tests/support/planted.py $(SEED)

benchmarks: test-setup
	$(TOX) -e original
	$(TOX) -e core,stock,sdk3,mxnet,tensorflow,torch -- --version
	$(ENVS)/torch/bin/python benchmarks/cost.py 1 6
	$(ENVS)/torch/bin/python benchmarks/cost.py 2 10
	@for name in one_host helpers relay idle fetch install sync mpi_hello mpi_output mpi_failure link sdk sharing; do \
		$(ENVS)/core/bin/python benchmarks/$$name.py || exit; done
	$(ENVS)/mxnet/bin/python benchmarks/frameworks.py mxnet
	$(ENVS)/tensorflow/bin/python benchmarks/frameworks.py mirrored master chief
	$(ENVS)/torch/bin/python benchmarks/frameworks.py ddp
	$(ENVS)/torch/bin/python benchmarks/restart.py
	$(ENVS)/torch/bin/python benchmarks/interrupted.py
	$(ENVS)/torch/bin/python benchmarks/autosave_steps.py
	$(ENVS)/torch/bin/python benchmarks/on_slurm.py

check-setup: $(TOX)
	@scripts/install-packages $(MPI_PACKAGES) $(BUILD_PACKAGES)

test-setup: check-setup
	@scripts/install-packages git openssl slirp4netns $(SLURM_LIBRARIES)
	@scripts/unpack-packages slurm $(SLURM_PACKAGES)
	@scripts/install-programs

frameworks-setup: test-setup
	@scripts/install-packages $(BROWSER_PACKAGES) cmake g++ libopenmpi-dev
	$(INSTALL) stock,report,$(FRAMEWORKS)

$(TOX):
	@scripts/install-packages python3-venv
	@echo "Installing tox in $(TRAINLAUNCH_CACHE)/runner"
	@$(PYTHON) -m venv $(TRAINLAUNCH_CACHE)/runner
	@$(TRAINLAUNCH_CACHE)/runner/bin/pip install --quiet 'tox>=4'
