# Each target first installs the extras that it needs into $(VENV).
PYTHON ?= python3
VENV ?= .venv
TEST_EXTRAS ?= test demo models notebooks peers
BIN := $(VENV)/bin

extras = $(patsubst %,$(VENV)/%.installed,$(1))

.PHONY: demo test test-tensorflow differential lint bench docs
.NOTPARALLEL:

demo: $(call extras,demo)
	$(BIN)/python examples/demo.py $(PHOTOS)

test: $(call extras,$(TEST_EXTRAS))
	$(BIN)/python -m pytest -q -n auto $(ARGS)

test-tensorflow: $(call extras,test tensorflow)
	$(BIN)/python -m pytest -q tests/jaxops/conventions -k tensorflow

differential: $(call extras,test)
	$(BIN)/python -m tests.differential $(ARGS)

lint: $(call extras,lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(call extras,bench demo models notebooks peers nncf tensorflow)
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(call extras,test)
	$(BIN)/python docs/write_api.py > docs/api.md
	$(BIN)/python docs/write_rules.py > docs/rules.md

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e ".[$*]"
	@# OpenVINO works without its telemetry, and tests should send none.
	$(if $(filter peers nncf,$*),$(BIN)/pip uninstall -q -y openvino-telemetry)
	@touch $@
