PYTHON ?= python3
BIN := .venv/bin

# Modules are compiled when first used, not at the install. Unless that is kept, every process compiles torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick benchmark gpu-check docs

demo: .venv/installed
	$(BIN)/pcformer fit

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 --dist worksteal

# The model against its equations, and the release's loss curves.
quick: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/pytest -q -n 2 --dist worksteal tests/config tests/model tests/release/test_training.py

# The peers pin other versions of our dependencies, so they live in a folder of their own.
benchmark: .venv/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/peers -r benchmarks/speed/peers.txt
	PYTHONPATH=.venv/peers $(BIN)/python -m benchmarks.speed $(ARGS)

# Without a GPU, the same checks run on the CPU.
gpu-check: .venv/installed
	$(BIN)/python -m pcformer.gpu_check $(ARGS)

docs: .venv/docs-installed
	$(BIN)/mkdocs build --strict

.venv/docs-installed: .venv/installed
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[docs]'
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
