PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0

.PHONY: demo test test-full test-gpu lint bench

demo: .venv/.examples
	$(BIN)/python examples/train_resnet.py --engine=ddp --sync-bn

test: .venv/.development
	$(BIN)/python -m pytest -m "not full"

test-full: .venv/.development
	$(BIN)/python -m pytest

test-gpu: .venv/.development
	$(BIN)/python -m pytest -m gpu

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.examples
	$(BIN)/python benchmarks/step_cost.py

# Torch goes in first, or the packages that need it would choose a version.
.venv/.examples: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[examples]"
	touch $@

.venv/.development: .venv/.examples
	$(BIN)/pip install --quiet --editable ".[examples,test,lint,deepspeed,fairscale,colossal]"
	$(BIN)/pip install --quiet --no-deps colossalai==0.5.0 peft galore_torch bitsandbytes
	touch $@
