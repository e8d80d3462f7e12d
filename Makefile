PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
READY := $(VENV)/.installed
# Paddle runs several ranks only on Linux.
RANKS := $(if $(filter Linux,$(shell uname -s)),2,1)

.PHONY: quickstart test lint docs test-gpu test-slurm test-kubernetes test-wine builtin faults cluster-faults soak bench agreement goodput

quickstart: $(READY)
	$(BIN)/python dist_train.py configs/quickstart.py --nprocs $(RANKS) --device cpu --resume
	@echo
	@echo "What to try next, after '. $(BIN)/activate':"
	@echo "  psenet evaluate checkpoints/quickstart     score the model again"
	@echo "  psenet train quickstart --overwrite        press Ctrl-C on the way, then go on with --resume"
	@echo "  psenet predict builtin photo.jpg --draw    find text with the model in the package"
	@echo "  docs/tutorial.md shows how to train on your own documents."

# Many tests wait for a watchdog or a timeout, so three at a time keep two cores busy.
# They start hundreds of processes, each of which would compile the source where PYTHONDONTWRITEBYTECODE is set.
test: lint docs
	$(BIN)/python -m compileall -q psenet commands configs datasets detection launcher models benchmarks
	$(BIN)/python -m pytest -n 3 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The manual, in build/site. A broken link or a page that is not in mkdocs.yml fails it.
docs: $(READY)
	$(BIN)/mkdocs build --strict

# The device tests on two real GPUs. Run it where a GPU build of Paddle and pytest-timeout are installed.
test-gpu:
	PSENET_TEST_DEVICE=gpu $(PYTHON) -m pytest tests/devices

# The docs' Slurm script on a Slurm of its own. It needs root and Debian's slurm-wlm, and a few minutes.
test-slurm: $(READY)
	PSENET_TEST_SLURM=1 $(BIN)/python -m pytest tests/launcher/runtime/test_slurm.py

# The manifests on a Kubernetes API server, and their commands as processes. It needs micromamba, and a few minutes.
test-kubernetes: $(READY) build/kubernetes
	PATH="$(abspath build/kubernetes/bin):$$PATH" PSENET_TEST_KUBERNETES=1 $(BIN)/python -m pytest tests/deploy

build/kubernetes:
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge kubernetes-server etcd minio-server

# The Windows wheels under wine. It needs wine and micromamba, and a few minutes.
test-wine: $(READY)
	$(BIN)/python -m pip install --quiet uv
	PATH="$(abspath $(BIN)):$$PATH" .ci/wine

# Make a trained model the one in the package: make builtin RUN=checkpoints/NAME
builtin: $(READY)
	$(BIN)/python -m psenet.detection.inference.make_builtin $(RUN)

# Some parts only: make bench ARGS="--only sample pytorch_ic15_cpu --threads 1"
bench: $(READY)
	$(BIN)/python -m benchmarks.speed $(ARGS)

# Some networks only: make agreement ARGS="--only resnet segformer"
agreement: $(READY) build/paddleseg
	$(BIN)/python -m benchmarks.agreement $(ARGS)

# Its networks import nothing that the dev extra lacks.
build/paddleseg: | $(READY)
	$(BIN)/python -m pip install --quiet --no-deps --target $@ paddleseg==2.8.0

# Some rows only: make goodput ARGS="--only kills_15 restart --length 2"
goodput: $(READY)
	$(BIN)/python -m benchmarks.goodput $(ARGS)

# An elastic job on hosts of its own. It needs root, iproute2, and the servers that .ci/run installs.
cluster-faults: $(READY)
	$(BIN)/python -m benchmarks.cluster faults $(ARGS)

faults soak: $(READY)
	$(BIN)/python -m benchmarks.$@

$(READY): pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[cpu,dev]"
	touch $@
