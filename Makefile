PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-quick lint

run: .venv/installed
	$(BIN)/python run.py $(ARGS)

test: .venv/installed
	$(BIN)/python -m pytest -n auto --dist loadfile --no-loadscope-reorder $(ARGS)

test-quick: .venv/installed
	$(BIN)/python -m pytest -n auto --dist loadfile -m "not slow" $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
# pip would use one core for this. Like pip, it passes over files that do not parse.
	$(BIN)/python -m compileall -qq -j0 .venv/lib || true
	touch $@
