# Every target sets up what it needs in .venv. PYTHON picks the interpreter.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
KERNELS := $(wildcard $(addprefix tf_sparse_opt/kernels/*.,cc h txt))

.PHONY: demo test test-gpu lint clean

demo: $(VENV)/installed
	$(BIN)/python examples/word_vectors.py

test: $(VENV)/test-tools
	$(BIN)/pytest -n 2 $(ARGS)

test-gpu: $(VENV)/test-tools
	$(BIN)/pip install --quiet 'tensorflow[and-cuda]'
	$(BIN)/pytest --require-gpu $(ARGS)

lint: $(VENV)/test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf .venv* build dist out *.egg-info tf_sparse_opt/kernels/*.so

$(VENV)/installed: pyproject.toml setup.py $(KERNELS)
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	rm -f tf_sparse_opt/kernels/*.so
	$(BIN)/pip install --quiet --editable .
	touch $@

# The test extra is read from pyproject.toml, so that the kernels are not compiled a second time.
$(VENV)/test-tools: $(VENV)/installed
	$(BIN)/python -c "from importlib.metadata import requires; \
	print(*(r.split(';')[0] for r in requires('tf_sparse_opt') if '\"test\"' in r), sep='\n')" > $@.txt
	$(BIN)/pip install --quiet --requirement $@.txt
	touch $@
