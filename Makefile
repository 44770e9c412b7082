PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
MICROMAMBA := $(shell command -v micromamba)
HAS_GPU = $(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU)

# Tests are chosen by the markers that pyproject.toml describes. `make test-full` widens these four.
SELECTED := not full
ON_OLD_TORCH := (every_torch or engines and portable and not slow) and not costly
ON_NEW_TORCH := every_torch and not costly or newest
ON_CUDA := (gpu or portable and not (slow or library)) and not costly
ANY := full or not full

# Torch's idle threads would spin on the cores that the other lane needs.
LANES := 2
PYTEST = -m pytest --numprocesses=$(LANES) --dist=loadgroup
ON_THE_CPU := OMP_WAIT_POLICY=passive CUDA_VISIBLE_DEVICES=

unexport PYTHONDONTWRITEBYTECODE
export PJRT_DEVICE := CPU
export TPU_SKIP_MDS_QUERY := 1

.PHONY: demo test test-slow test-xla test-newest test-cuda test-hosts test-full environments gpu-check lint docs bench soak

demo: .venv/.examples
	$(BIN)/python examples/train_resnet.py --engine=ddp --sync-bn

test: .venv/.development
	$(ON_THE_CPU) $(BIN)/python $(PYTEST) -m "($(SELECTED)) and not (slow or gpu or xla or hosts)"

test-slow: .venv/.development
	$(ON_THE_CPU) $(BIN)/python $(PYTEST) -m "($(SELECTED)) and slow and not (newest or gpu or xla or hosts)"

test-xla: .venv-xla/.development
	$(ON_THE_CPU) .venv-xla/bin/python $(PYTEST) \
		-m "($(SELECTED)) and (xla or ($(ON_OLD_TORCH)) and not (full or once or library or gpu or hosts))"

test-newest: .venv-newest/.development
	$(ON_THE_CPU) .venv-newest/bin/python $(PYTEST) -m "($(SELECTED)) and ($(ON_NEW_TORCH)) and not (gpu or xla or hosts)"

# On the GPUs that the driver lists, or else on four simulated ones.
test-cuda: .venv/.development
	OMP_WAIT_POLICY=passive $(BIN)/python $(if $(HAS_GPU),,tests/simulated_cuda --gpus 4 python) \
		$(PYTEST) --device=cuda -m "($(SELECTED)) and ($(ON_CUDA)) and not (xla or hosts)"

# As root, with Debian's iproute2, slurmctld, slurmd, slurm-client and munge. Without micromamba, put SeaweedFS on PATH.
test-hosts: .venv/.development $(if $(MICROMAMBA),.venv-seaweedfs/bin/weed)
	$(BIN)/python -m pytest tests/hosts -m "$(SELECTED)" -p no:cacheprovider

test-full:
	$(MAKE) --keep-going test test-slow test-xla test-newest test-cuda $(if $(filter 0,$(shell id -u)),test-hosts) \
		SELECTED="$(ANY)" ON_OLD_TORCH="$(ANY)" ON_NEW_TORCH="every_torch or newest or engines and not full" ON_CUDA="gpu or portable"

# For a machine with GPUs: the tests and then the benchmarks, in the active environment, with no network.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(PARTS)

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.development
	$(BIN)/mkdocs build --strict

bench: .venv/.peers
	$(BIN)/python benchmarks/speed/one_process.py
	$(if $(HAS_GPU),,$(BIN)/python tests/simulated_cuda python benchmarks/speed/waits.py)
	$(BIN)/python benchmarks/speed/backends.py
	$(BIN)/python benchmarks/speed/commands.py
	$(BIN)/python benchmarks/speed/growth.py
	$(BIN)/python benchmarks/speed/exact.py
	$(BIN)/python benchmarks/save_stall.py
	$(BIN)/python benchmarks/sharded_save.py
	$(BIN)/python benchmarks/model_memory.py
	$(BIN)/python $(if $(HAS_GPU),,tests/simulated_cuda --gpus 2 python) benchmarks/long_sequences.py

soak: .venv/.development
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/soak.py --bucket --kills 50
	$(BIN)/python benchmarks/recovery_soak.py $(if $(filter 0,$(shell id -u)),--hosts)

# The environments. With --jobs their torches come side by side. Powertrain goes into one at a time, since each
# install writes powertrain.egg-info. Python compiles what is imported, which is a small part of what is installed.
INSTALL := -m pip install --quiet --no-compile
BACKENDS := deepspeed,fairscale,colossal,accelerate
COLOSSALAI := --no-deps colossalai==0.5.0 peft galore_torch bitsandbytes
IN_TURN := $(if $(shell command -v flock),flock setup.cfg)

environments: .venv/.development .venv-xla/.development .venv-newest/.development

# Torch goes in first, or the packages that need it would choose a version.
.venv/.examples: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) $(TORCH)
	$(IN_TURN) $(BIN)/python $(INSTALL) --editable ".[examples]"
	touch $@

# aiobotocore pins botocore, and pip finds the boto3 that fits much faster without the other packages.
.venv/.development: .venv/.examples
	$(BIN)/python $(INSTALL) aiobotocore boto3
	$(IN_TURN) $(BIN)/python $(INSTALL) --editable ".[examples,test,front-test,lint,docs,$(BACKENDS),lightning,transformers,tensorboard,mlflow,wandb,onnx,s3]"
	$(BIN)/python $(INSTALL) $(COLOSSALAI)
	touch $@

.venv/.peers: .venv/.examples
	$(BIN)/python $(INSTALL) --editable ".[bench,deepspeed]"
	touch $@

# An S3 server for the tests on several hosts: one static program.
.venv-seaweedfs/bin/weed:
	$(MICROMAMBA) create --quiet --yes --prefix $(CURDIR)/.venv-seaweedfs --override-channels --channel conda-forge \
		--no-deps seaweedfs=4.18

# conda-forge has a CPU build of this torch, of 1 GB. PyPI's brings several GB of CUDA.
.venv-xla/bin/python:
ifdef MICROMAMBA
	$(MICROMAMBA) create --quiet --yes --prefix $(CURDIR)/.venv-xla --override-channels --channel conda-forge \
		python=3.11 pip numpy 'pytorch=2.9.1=cpu_generic*'
else
	$(PYTHON) -m venv .venv-xla
endif

.venv-xla/.development: setup.cfg | .venv-xla/bin/python
	$(IN_TURN) .venv-xla/bin/python $(INSTALL) --editable ".[examples,test,xla]"
	touch $@

# PyPI's build, of 6 GB with CUDA: the one that users get.
.venv-newest/.development: setup.cfg requirements-newest.txt
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/python $(INSTALL) --requirement requirements-newest.txt
	$(IN_TURN) .venv-newest/bin/python $(INSTALL) --requirement requirements-newest.txt --editable ".[examples,test,$(BACKENDS)]" \
		torchdata webdataset
	.venv-newest/bin/python $(INSTALL) $(COLOSSALAI)
	touch $@
