PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The tests start Lockgate hundreds of times, and each start would compile it again.
unexport PYTHONDONTWRITEBYTECODE
PIP ?= $(BIN)/python -m pip
NPM_INSTALL := npm install --no-package-lock --no-audit --no-fund
# What mcp-proxy runs on in `make bench`.
NODES ?= .cache/node-24/bin/node .cache/node-newest/bin/node

.PHONY: serve test test-editors test-servers test-real lint wheels docs bench bench-wrap \
	bench-locked bench-injection constraints

serve: $(VENV)/.installed
	$(BIN)/lockgate serve $(ARGS)

# These tests often wait, so it takes three workers to keep two cores busy.
test: $(VENV)/.installed-dev tests/node/node_modules .cache/huggingface
	$(BIN)/pytest -n 3 --dist loadfile --ignore tests/editors --ignore tests/differential $(ARGS)

test-editors: $(VENV)/.installed-dev .cache/editors/.installed .cache/servers/.installed
	.ci/offline $(BIN)/pytest -n 2 --dist loadgroup tests/editors $(ARGS)

test-servers: $(VENV)/.installed-dev .cache/servers/.installed
	.ci/offline $(BIN)/pytest -n 2 --dist loadgroup tests/differential $(ARGS)

# In one run, the servers' short tests fill the time until the last editor is done.
test-real: $(VENV)/.installed-dev .cache/editors/.installed .cache/servers/.installed
	.ci/offline $(BIN)/pytest -n 2 --dist loadgroup tests/editors tests/differential $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheels: $(VENV)/.installed-dev
	.ci/wheel
	.ci/wheels

docs: $(VENV)/.installed-dev
	$(BIN)/python -m tests.docs.reference

bench: $(VENV)/.installed-dev tests/node/node_modules $(NODES)
	$(PIP) install -q -c constraints.txt -e '.[bench]'
	$(BIN)/python -m benchmarks.gateway $(NODES:%=--node %) $(ARGS)

bench-wrap: $(VENV)/.installed-dev .cache/servers/.installed
	.ci/offline $(BIN)/python -m benchmarks.wrap

bench-locked: $(VENV)/.installed-dev .cache/servers/.installed
	.ci/offline $(BIN)/python -m benchmarks.locked $(ARGS)

bench-injection: $(VENV)/.installed-dev .cache/agentdojo/recording.json
	$(BIN)/python -m benchmarks.injection .cache/agentdojo/recording.json $(ARGS)

constraints: $(VENV)/.installed-dev
	$(BIN)/uv pip compile -q --upgrade --universal --all-extras --no-header --no-annotate \
		--python-version 3.11 -o constraints.txt pyproject.toml

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) install -q -c constraints.txt -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) install -q -c constraints.txt -e '.[dev]'
	touch $@

# Without npm, the tests that need these programs skip and say so.
tests/node/node_modules: tests/node/package.json
	if command -v npm >/dev/null; then \
		cd tests/node && $(NPM_INSTALL) && touch node_modules; fi

.cache/node-%/bin/node:
	micromamba create -qy -p $(CURDIR)/.cache/node-$* -c conda-forge nodejs$(filter-out =newest,=$*)

.cache/editors/.installed: tests/editors/package.json
	mkdir -p $(@D) && cp $^ $(@D)
	cd $(@D) && $(NPM_INSTALL)
	touch $@

# With a constraints file, uvx would not take the installed tools.
.cache/servers/.installed: tests/differential/package.json tests/differential/requirements.txt \
		tests/support/warm.py | $(VENV)/.installed-dev
	mkdir -p $(@D) && cp $^ $(@D)
	cd $(@D) && $(NPM_INSTALL)
	UV_TOOL_DIR=$(CURDIR)/$(@D)/tools UV_TOOL_BIN_DIR=$(CURDIR)/$(@D)/bin \
		xargs -n 1 $(BIN)/uv tool install -q --python $(BIN)/python < $(@D)/requirements.txt
	$(BIN)/python -m tests.support.warm
	touch $@

# AgentDojo brings many packages, so it gets a venv of its own.
.cache/agentdojo/recording.json: benchmarks/injection/record.py | $(VENV)/.installed-dev
	$(BIN)/uv venv -q --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install -q --python $(@D)/bin/python agentdojo==0.1.35
	$(@D)/bin/python $< > $@.part
	mv $@.part $@

# The tests download nothing themselves. Without this model, those of embeddings skip.
.cache/huggingface: | $(VENV)/.installed-dev
	-$(BIN)/hf download -q --cache-dir $@ Xenova/all-MiniLM-L6-v2 tokenizer.json onnx/model.onnx
