# Each target makes .venv and installs what it needs. All it takes is Python 3.11 or later.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
PYTEST := $(BIN)/python -m pytest
# Temporal's integration takes only this older OpenAI Agents, so the benchmarks get a copy of their
# own. The `bench` extra brings what the two depend on.
OLDER_AGENTS := .venv/older-agents

.PHONY: demo test test-browser test-slow test-model chaos lint bench constraints

demo: .venv/.core
	@$(BIN)/perdure demo $(if $(MODEL),--model "$(MODEL)")

# The tests start hundreds of processes, which should not each compile the source anew.
test: .venv/.dev
	@$(BIN)/python -m compileall -q perdure activities protocol store strategies worker workflows \
		benchmarks tests
	$(PYTEST) -n 5 --dist worksteal

# The console. Needs Chromium, on PATH or in PERDURE_TEST_CHROMIUM.
test-browser: .venv/.dev
	$(PYTEST) -n 2 --dist worksteal -m "browser and not slow" tests/console

# The full size of each large scenario.
test-slow: .venv/.dev
	$(PYTEST) -n 3 --dist worksteal -m "slow and not model" --timeout 1800

# Real processes under 300 faults. For another size: make chaos CHAOS="--runs 20 --faults 5".
chaos: .venv/.dev
	$(BIN)/python -m tests.chaos $(CHAOS)

# Needs MODEL, and its key or server. For more APIs: MODEL_APIS="chat responses anthropic google".
test-model: .venv/.dev
	$(PYTEST) -m model

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

bench: .venv/.core
	$(INSTALL) -e ".[bench]"
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --upgrade --no-deps \
		--target $(OLDER_AGENTS) openai-agents==0.22.3 temporalio-openai-agents==1.1.0
	PYTHONPATH=$(OLDER_AGENTS) $(BIN)/python -m benchmarks

# Pins the newest versions that pyproject.toml allows.
constraints:
	$(PYTHON) -m venv --clear .venv/pinning
	.venv/pinning/bin/python -m pip install --quiet --disable-pip-version-check -e ".[dev,bench]"
	.venv/pinning/bin/python -m pip freeze --exclude-editable > constraints.txt
	rm -rf .venv/pinning

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Perdure needs Python 3.11 or later. Name one: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e ".[dev]"
	@touch $@ .venv/.core
