PYTHON ?= python3
ARGS ?=
BENCH ?= peers
BIN := .venv/bin

.PHONY: run test lint bench wheel

run: .venv/.run
	@$(BIN)/python run.py $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/.bench
	$(BIN)/python -m benchmarks.$(BENCH) $(ARGS)

wheel: .venv/.dev
	$(BIN)/python -m build --wheel

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: setup.py | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.bench: setup.py | $(BIN)/python
	$(BIN)/python -m pip install -e '.[bench]'
	touch $@ .venv/.run

.venv/.dev: setup.py | $(BIN)/python
	$(BIN)/python -m pip install -e '.[test,dev]'
	touch $@ .venv/.run
