PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.demo
	$(BIN)/rlvitals demo $(ARGS)

test: .venv/.test .venv/trl-ppo
	$(BIN)/pytest -n 3 $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

.venv/.torch:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	touch $@

.venv/.demo: .venv/.torch pyproject.toml
	$(BIN)/pip install --quiet --editable '.[torch]'
	touch $@

.venv/.test: .venv/.torch pyproject.toml
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

# The last release of TRL that has PPOTrainer. It borrows the test environment's other packages.
.venv/trl-ppo: | .venv/.test
	$(BIN)/pip install --quiet --no-deps --target $@ 'trl==1.12.*'
