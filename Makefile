# Every target sets up what it needs, in folders named .venv*. PYTHON picks the interpreter.
PYTHON ?= python3
# TensorFlow Addons needs TensorFlow 2.15, which needs Python 3.11 or older.
ADDONS_PYTHON ?= $(firstword $(foreach p,$(PYTHON) python3.11 python3.10,$(shell \
	$(p) -c 'import sys; sys.version_info < (3, 12) and print(sys.executable)' 2>/dev/null)))
BIN := .venv/bin
KERNELS := tf_sparse_opt/kernels
SANITIZED := build/sanitized
# The release that the time to trace is compared with.
BASELINE := build/c479090

.PHONY: demo test test-addons test-gpu test-install lint sanitize stress bench clean

demo: .venv/installed
	$(BIN)/python examples/word_vectors.py

test: .venv/test-tools $(if $(ARGS),,test-addons)
	$(BIN)/pytest -q -n 2 --dist loadgroup $(ARGS)

ifneq ($(ADDONS_PYTHON)$(CI),)
test-addons: .venv/installed .venv-addons/installed
	.venv-addons/bin/python -m pytest -q --confcutdir=tests/addons tests/addons
else
test-addons:
	@echo "Skipping the tests beside TensorFlow Addons: they need Python 3.10 or 3.11."
endif

test-gpu: .venv/test-tools
	$(BIN)/pip install --quiet 'tensorflow[and-cuda]'
	$(BIN)/pytest -q --require-gpu $(ARGS)

test-install: .venv/test-tools
	$(BIN)/python tools/install_matrix.py

lint: .venv/test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Runs in a copy of the package, so that the everyday library stays as it is.
sanitize: .venv/test-tools
	rm -rf $(SANITIZED) && mkdir -p $(SANITIZED) && cp -r tf_sparse_opt tests pyproject.toml $(SANITIZED)
	$(CXX) $$(cat $(KERNELS)/compile_flags.txt) -O1 -g1 -fsanitize=address,undefined \
		-fno-sanitize-recover=all -fPIC -shared -I. $(KERNELS)/*/*.cc \
		-o $(SANITIZED)/$(KERNELS)/libtso_kernels.so
	cd $(SANITIZED) && PYTHONPATH=$$PWD TSO_EXAMPLES=$${TSO_EXAMPLES:-200} \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0 \
		$(CURDIR)/$(BIN)/python -m pytest -q --capture=sys tests/kernels tests/tables \
		tests/layers/test_embedding_bag.py -k "test_kernels or test_bag_ops or empty or prepared \
		or every_kernel or (fused and (dense_optimizer or drawn_bags or 16_bit))"

stress: .venv/test-tools
	$(BIN)/pytest -q tests/stress

bench: .venv/test-tools .venv-addons/installed .venv-torch/installed $(BASELINE)/built
	$(BIN)/python benchmarks/pooled.py --torch .venv-torch/bin/python
	$(BIN)/python benchmarks/first_step.py $(BASELINE)/package
	$(BIN)/python benchmarks/peers.py --addons .venv-addons/bin/python --torch .venv-torch/bin/python
	$(BIN)/python benchmarks/fit_steps.py
	$(BIN)/python benchmarks/updates.py

clean:
	rm -rf .venv* build dist out *.egg-info $(KERNELS)/*.so

.venv/installed: pyproject.toml setup.py $(wildcard $(addprefix $(KERNELS)/,*/*.cc */*.h *.txt))
	test -d .venv || $(PYTHON) -m venv .venv
	rm -f $(KERNELS)/*.so
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

# The test extra is read from the metadata, so that the kernels are not compiled a second time.
.venv/test-tools: .venv/installed
	$(BIN)/python -c "from importlib.metadata import requires; \
	print(*(r.split(';')[0] for r in requires('tf_sparse_opt') if '\"test\"' in r), sep='\n')" > $@.txt
	$(BIN)/pip install --quiet --no-compile --requirement $@.txt
	touch $@

.venv-addons/installed:
	$(or $(ADDONS_PYTHON),$(error TensorFlow Addons needs Python 3.10 or 3.11: set ADDONS_PYTHON)) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile tensorflow==2.15.1 tensorflow-addons==0.23.0 pytest
	touch $@

$(BASELINE)/built: | .venv/installed
	rm -rf $(@D) && mkdir -p $(@D)/source && git archive $(notdir $(@D)) | tar -x -C $(@D)/source
	$(BIN)/pip install --quiet --no-deps --target $(@D)/package $(@D)/source
	touch $@

.venv-torch/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile torch==2.13.0 fbgemm-gpu-cpu==1.8.0 numpy
	touch $@
