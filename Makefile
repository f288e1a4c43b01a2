PYTHON ?= python3
ARGS ?=
BENCH ?= peers
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test lint bench wheel

run: $(VENV)/.run
	@$(BIN)/python run.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.$(BENCH) $(ARGS)

wheel: $(VENV)/.dev
	$(BIN)/python -m build --wheel

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: setup.py | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.bench: setup.py | $(BIN)/python
	$(BIN)/python -m pip install -e '.[bench]'
	touch $@ $(VENV)/.run

$(VENV)/.dev: setup.py | $(BIN)/python
	$(BIN)/python -m pip install -e '.[test,dev]'
	touch $@ $(VENV)/.run
