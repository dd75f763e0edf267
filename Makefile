PYTHON ?= python3
# One known-good torch for the checkout; pyproject.toml gives the supported range.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: lab test lint notebooks

lab: .venv/installed
	$(BIN)/jupyter lab --notebook-dir=. notebooks/01_start_here.ipynb

# Each notebook gets one thread: two that spin on the same cores can stall for minutes.
test: .venv/installed
	$(BIN)/pytest -n 2
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --nbval --nbval-current-env \
		--nbval-sanitize-with tests/nbval.cfg notebooks

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Run the notebooks again and store their outputs.
notebooks: .venv/installed
	$(BIN)/jupyter nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False \
		--ExecutePreprocessor.store_widget_state=False notebooks/*.ipynb

# torchao is for pytest alone: where transformers can import it, notebooks fill with its warnings.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install '$(TORCH)' -e '.[dev]'
	$(BIN)/pip install --no-deps --upgrade --target .venv/oracles torchao==0.18.0
	touch $@
