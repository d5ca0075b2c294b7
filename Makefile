PYTHON ?= python3
# Of each of the two long runs of `make chaos`.
CALLS ?= 1000000
BIN := .venv/bin
PARTS := broker cli client config core dashboard gateway registry worker
NPM := cd client-ts && PATH="$(CURDIR)/.programs/tools/bin:$$PATH" npm --loglevel error

export PATH := $(CURDIR)/$(BIN):$(PATH)
# The tests start hundreds of processes, and none should have to compile a module again.
unexport PYTHONDONTWRITEBYTECODE

# What `make quick` runs: the unit tests, and a fleet's main paths through each way in.
QUICK := tests/unit tests/config tests/client tests/gateway/test_gateway.py tests/worker/test_results.py \
	tests/broker/test_formats.py

.PHONY: demo quick test test-all lint format docs bench chaos lock schema

demo: .venv/installed
	$(BIN)/toolq up examples/mcp.json --data-dir .venv/demo --port 0 --flower-port 0 -- python examples/demo.py

quick: lint
	$(BIN)/pytest --numprocesses 3 --quiet $(QUICK)

test: lint
	$(BIN)/pytest --numprocesses 4

test-all: lint
	$(BIN)/pytest --numprocesses 4 --redis both --exhaustive

lint: .programs/installed client-ts/node_modules/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	@command -v luacheck >/dev/null || { echo 'This needs luacheck. On Debian: apt-get install lua-check'; exit 1; }
	luacheck --quiet broker
	$(NPM) run lint
	$(NPM) exec -- biome ci --error-on-warnings --config-path ../dashboard ../dashboard ../benchmarks/node

format: .venv/installed client-ts/node_modules/installed
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format
	$(NPM) run format
	$(NPM) exec -- biome check --write --config-path ../dashboard ../dashboard ../benchmarks/node

docs: .venv/installed
	$(BIN)/python docs/stage_site.py
	$(BIN)/zensical build --clean --strict

bench: .programs/installed
	$(BIN)/python -m benchmarks

chaos: .programs/installed
	$(BIN)/python -m tests.chaos --calls 100000
	$(BIN)/python -m tests.chaos --calls $(CALLS) --sentinel with-others
	$(BIN)/python -m tests.chaos --calls $(CALLS) --cluster

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--group dev --all-extras pyproject.toml --output-file requirements.lock

schema: .venv/installed
	$(BIN)/toolq schema > docs/config.schema.json
	$(BIN)/python -m tests.support.typescript_types

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv

.venv/installed: $(BIN)/uv pyproject.toml requirements.lock
	$(BIN)/uv pip install --quiet --python .venv --compile-bytecode --requirement requirements.lock --editable .
	$(BIN)/python -m compileall -q $(PARTS)
	touch $@

.programs/installed: .venv/installed tests/support/programs.py tests/support/node/package-lock.json
	$(BIN)/python -m tests.support.programs
	touch $@

client-ts/node_modules/installed: client-ts/package-lock.json | .programs/installed
	$(NPM) ci --ignore-scripts
	touch $@
