# Each target installs what it needs into a virtual environment beside this file.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint test-slow bench

demo: .venv/installed
	$(BIN)/visionmill demo

test: .venv/installed-dev
	$(BIN)/pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The heavy peers take about 6 GB, and Ultralytics is AGPL, so they get a place of their own.
test-slow: .venv-peers/installed
	.venv-peers/bin/pytest -m slow

bench: .venv/installed-dev
	$(BIN)/python benchmarks/augment.py
	$(BIN)/python benchmarks/ops.py
	$(BIN)/python benchmarks/rerun.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv-peers/installed: pyproject.toml
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --editable '.[dev]' torch torchvision ultralytics
	touch $@
