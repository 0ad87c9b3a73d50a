PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: serve test lint docs bench constraints

serve: $(VENV)/.installed
	$(BIN)/lockgate serve $(ARGS)

test: $(VENV)/.installed-dev tests/node/node_modules .cache/huggingface
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-dev
	$(BIN)/python -m tests.docs.reference

bench: $(VENV)/.installed-dev tests/node/node_modules
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[bench]'
	$(BIN)/python -m benchmarks.gateway $(ARGS)

constraints: $(VENV)/.installed-dev
	$(BIN)/uv pip compile -q --upgrade --universal --all-extras --no-header --no-annotate \
		--python-version 3.11 -o constraints.txt pyproject.toml

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[dev]'
	touch $@

# Without npm, the tests that need these programs skip and say so.
tests/node/node_modules: tests/node/package.json
	if command -v npm >/dev/null; then \
		cd tests/node && npm install --no-package-lock --no-audit --no-fund && touch node_modules; fi

# The tests download nothing themselves. Without this model, those of embeddings skip.
.cache/huggingface: | $(VENV)/.installed-dev
	-$(BIN)/hf download -q --cache-dir $@ Xenova/all-MiniLM-L6-v2 tokenizer.json onnx/model.onnx
