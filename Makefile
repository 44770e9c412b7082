PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
MICROMAMBA := $(shell command -v micromamba)
ANY := full or not full
SELECTED := not full
# Which of the core's tests run again on the oldest torch that is supported.
ON_OLD_TORCH := engines
# Torch's idle threads would spin on the cores that the other lane needs.
LANES := 2
PYTEST = OMP_WAIT_POLICY=passive $(1)/bin/python -m pytest --numprocesses=$(LANES) --dist=loadgroup

unexport PYTHONDONTWRITEBYTECODE
export PJRT_DEVICE := CPU
export TPU_SKIP_MDS_QUERY := 1

.PHONY: demo test test-full test-main test-xla test-hosts test-gpu lint docs bench soak

demo: .venv/.examples
	$(BIN)/python examples/train_resnet.py --engine=ddp --sync-bn

test:
	$(MAKE) --keep-going test-main test-xla

test-full:
	$(MAKE) --keep-going test-main test-xla $(if $(filter 0,$(shell id -u)),test-hosts) SELECTED="$(ANY)" ON_OLD_TORCH="$(ANY)"

test-main: .venv/.development
	$(call PYTEST,.venv) -m "($(SELECTED)) and not xla and not hosts"

test-xla: .venv-xla/.development
	$(call PYTEST,.venv-xla) -m "($(SELECTED)) and (xla or ($(ON_OLD_TORCH)) and not (full or once or library or hosts))"

# As root, with Debian's iproute2, slurmctld, slurmd, slurm-client and munge.
test-hosts: .venv/.development
	$(BIN)/python -m pytest tests/hosts -m "$(SELECTED)" -p no:cacheprovider

test-gpu: .venv/.development
	$(BIN)/python -m pytest -m gpu

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.development
	$(BIN)/mkdocs build --strict

bench: .venv/.peers
	$(BIN)/python benchmarks/speed/one_process.py
	$(BIN)/python benchmarks/speed/backends.py
	$(BIN)/python benchmarks/speed/commands.py
	$(BIN)/python benchmarks/speed/growth.py
	$(BIN)/python benchmarks/save_stall.py
	$(BIN)/python benchmarks/model_memory.py

soak: .venv/.development
	$(BIN)/python benchmarks/soak.py

# Torch goes in first, or the packages that need it would choose a version.
.venv/.examples: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[examples]"
	touch $@

.venv/.development: .venv/.examples
	$(BIN)/pip install --quiet --editable ".[examples,test,front-test,lint,docs,deepspeed,fairscale,colossal,accelerate,tensorboard,mlflow,wandb,onnx]"
	$(BIN)/pip install --quiet --no-deps colossalai==0.5.0 peft galore_torch bitsandbytes
	touch $@

.venv/.peers: .venv/.examples
	$(BIN)/pip install --quiet --editable ".[bench,deepspeed]"
	touch $@

# conda-forge has a CPU build of this torch, of 1 GB. PyPI's brings several GB of CUDA.
.venv-xla/bin/python:
ifdef MICROMAMBA
	$(MICROMAMBA) create --quiet --yes --prefix $(CURDIR)/.venv-xla --override-channels --channel conda-forge \
		python=3.11 pip numpy 'pytorch=2.9.1=cpu_generic*'
else
	$(PYTHON) -m venv .venv-xla
endif

.venv-xla/.development: setup.cfg | .venv-xla/bin/python
	.venv-xla/bin/python -m pip install --quiet --editable ".[examples,test,xla]"
	touch $@
