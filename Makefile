PYTHON ?= python3
BIN := .venv/bin
# Two fifths of the installed source. Python compiles the few files of it that are used when it imports them.
SELDOM_IMPORTED := site-packages/(.*/tests|transformers/models|ray/(data|llm|rllib|serve|train|tune)|debugpy|mypyc?|torch/testing/_internal)/

.PHONY: run test test-quick lint lint-quick types

run: .venv/installed
	$(BIN)/python run.py $(ARGS)

test: .venv/installed
	$(BIN)/python -m pytest -n auto --dist loadfile --no-loadscope-reorder $(ARGS)

test-quick: .venv/installed
	$(BIN)/python -m pytest -n auto --dist loadfile -m "not slow" $(ARGS)

lint: lint-quick types

lint-quick: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

types: .venv/installed
	$(BIN)/mypy

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
# The pip that comes with Python 3.11 takes longer to resolve than its upgrade takes.
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
# pip would use one core for this. Like pip, it passes over files that do not parse.
	$(BIN)/python -m compileall -qq -j0 -x '$(SELDOM_IMPORTED)' .venv/lib || true
	touch $@
