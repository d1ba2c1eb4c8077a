PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv

.PHONY: demo test lint benchmark
.PRECIOUS: $(VENV)-%/installed

demo: $(VENV)-demo/installed
	$(VENV)-demo/bin/dkcode demo

test: $(VENV)-test/installed
	$(VENV)-test/bin/pytest $(ARGS)

lint: $(VENV)-lint/installed
	$(VENV)-lint/bin/ruff check .
	$(VENV)-lint/bin/ruff format --check .
	$(VENV)-lint/bin/mypy
	$(VENV)-lint/bin/lint-imports

benchmark: $(VENV)-benchmark/installed
	$(VENV)-benchmark/bin/python benchmarks/run.py $(ARGS)

# Each target has its own environment, with the extra of the same name. The demo needs none.
$(VENV)-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --editable ".$(if $(filter demo,$*),,[$*])"
	touch $@
