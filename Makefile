PYTHON ?= python3
ARGS ?=
BENCH ?= peers
VENV ?= .venv
BIN := $(VENV)/bin
BUILD := setup.py $(wildcard kernel/*.[ch] kernel/*/*.[ch])
FUZZ_SECONDS ?= 600
# Many tests wait for processes or servers, so three workers keep two cores busy. Ordered by their number of tests, the
# slowest files would start last.
PYTEST := $(BIN)/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder

.PHONY: run test test-slow lint reference docs bench gpu fuzz wheel wine

run: $(VENV)/.run
	@$(BIN)/python run.py $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

reference: $(VENV)/.dev
	$(BIN)/python -m tools.reference

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.$(BENCH) $(ARGS)

gpu: $(VENV)/.bench $(VENV)/.dev
	$(BIN)/python -c 'import loaders; loaders.Loader(loaders.GeneratedData(1), 1, device="cuda")'
	$(BIN)/python -m pytest -m cuda
	$(BIN)/python -m benchmarks.gpu $(ARGS)

fuzz: $(VENV)/.dev
	$(BIN)/python -m tests.kernel.programs jpeg build/fuzz -max_total_time=$(FUZZ_SECONDS)
	$(BIN)/python -m tests.kernel.programs png build/fuzz -max_total_time=$(FUZZ_SECONDS)
	$(BIN)/python -m tests.kernel.programs lines build/fuzz -max_total_time=$(FUZZ_SECONDS)

wine: $(VENV)/.dev
	$(BIN)/python -m tests.windows.wine $(WINE_PACKAGES)
	$(BIN)/python -m pytest -v -rP tests/windows/under_wine.py $(ARGS)

wheel: $(VENV)/.dev
	$(BIN)/python -m build --wheel

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: $(BUILD) | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.bench: $(BUILD) | $(BIN)/python
	$(BIN)/python -m pip install -e '.[bench]'
	touch $@ $(VENV)/.run

$(VENV)/.dev: $(BUILD) | $(BIN)/python
	$(BIN)/python -m pip install -e '.[test,dev]'
	touch $@ $(VENV)/.run
