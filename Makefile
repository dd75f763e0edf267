PYTHON ?= python3
# One known-good torch for the checkout; pyproject.toml gives the supported range.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: lab test lint notebooks

# The default URL is the one that Jupyter prints, for a machine with no browser. GPU containers often run as root.
lab: .venv/installed
	$(BIN)/jupyter lab --allow-root --notebook-dir=. --LabApp.default_url=/lab/tree/notebooks/01_start_here.ipynb

# Each notebook gets one thread: two that spin on the same cores can stall for minutes.
# The browser tests run alone, because they check response times.
test: .venv/installed
	$(BIN)/pytest -n 2 --ignore tests/browser
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --nbval --nbval-current-env \
		--nbval-sanitize-with tests/nbval.cfg notebooks
	$(BIN)/pytest tests/browser

# The JavaScript's linter needs Node.js.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx --yes @biomejs/biome@2.6.12 check --error-on-warnings

# Run the notebooks again and store their outputs.
notebooks: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.notebooks.store

# The oracles are for pytest alone: where transformers can import torchao, notebooks fill with its warnings.
.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install '$(TORCH)' -e '.[dev]'
	$(BIN)/pip install --no-deps --upgrade --target .venv/oracles torchao==0.18.0 compressed-tensors==0.21.0 loguru
	touch $@

# Made once and checked first: venv would not replace the interpreter of an earlier attempt.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "moelab needs Python 3.11 or later, and $(PYTHON) is older. Name another, such as PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
