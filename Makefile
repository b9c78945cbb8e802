PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test lint benchmark

# Trains, then resumes from the checkpoint and trains further.
demo: $(VENV)/.demo
	rm -f checkpoints/demo.pt
	$(BIN)/rankrun -np 2 examples/train.py --checkpoint checkpoints/demo.pt --steps 100
	$(BIN)/rankrun -np 2 examples/train.py --checkpoint checkpoints/demo.pt --steps 200

test: $(VENV)/.dev
	$(BIN)/pytest -n 3

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: $(VENV)/.demo
	$(BIN)/python benchmarks/launch.py

# Compiled as an ordinary install would be, so that start-up is as fast as users see it.
$(VENV)/.demo: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[examples]'
	$(BIN)/python -m compileall -q src
	touch $@

$(VENV)/.dev: $(VENV)/.demo
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
