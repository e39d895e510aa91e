# Every target sets up what it needs, in folders named .venv*. PYTHON picks the interpreter.
PYTHON ?= python3
# TensorFlow Addons needs TensorFlow 2.15, which needs Python 3.11 or older.
ADDONS_PYTHON ?= $(firstword $(foreach p,$(PYTHON) python3.11 python3.10,$(shell \
	$(p) -c 'import sys; sys.version_info < (3, 12) and print(sys.executable)' 2>/dev/null)))
# It comes with the CUDA toolkit.
COMPUTE_SANITIZER ?= compute-sanitizer
BIN := .venv/bin
# pip compiles nothing, so each module is compiled on its first import, and must be kept.
unexport PYTHONDONTWRITEBYTECODE
KERNELS := tf_sparse_opt/kernels
SANITIZED := build/sanitized
SANITIZERS := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZED_PYTEST = cd $(SANITIZED) && PYTHONPATH=$$PWD TSO_EXAMPLES=$${TSO_EXAMPLES:-200} \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0 \
	$(CURDIR)/$(BIN)/python -m pytest -q --capture=sys
ARM := build/arm
GPU_COMPILER := build/gpu/compile_for_a100

.PHONY: demo test test-quick test-addons test-cuda test-gpu test-gpu-compile test-install \
	wheels test-arm lint sanitize sanitize-gpu stress bench bench-gpu clean

demo: .venv/installed
	$(BIN)/python examples/word_vectors.py

test: .venv/test-tools $(if $(ARGS),,test-addons test-cuda)
	$(BIN)/pytest -q -n 2 --dist loadgroup $(ARGS)

test-quick: export TSO_EXAMPLES = 5
test-quick: .venv/test-tools
	$(BIN)/pytest -q -n 2 --dist loadgroup --quick
	TSO_CUDA=1 $(BIN)/pytest -q -n 2 --quick tests/cuda

test-cuda: .venv/test-tools
	TSO_CUDA=1 $(BIN)/pytest -q -n 2 -k cuda $(ARGS)

ifneq ($(ADDONS_PYTHON)$(CI),)
test-addons: .venv/installed .venv-addons/installed
	.venv-addons/bin/python -m pytest -q --confcutdir=tests/addons tests/addons
else
test-addons:
	@echo "Skipping the tests beside TensorFlow Addons: they need Python 3.10 or 3.11."
endif

test-gpu: .venv/cuda-libraries
	TSO_GPU=1 $(BIN)/pytest -q $(ARGS)

test-gpu-compile: $(GPU_COMPILER)
	PYTHONPATH=tests:$$PYTHONPATH $(BIN)/python tools/gpu/check_compiled.py $(GPU_COMPILER) $(CASES)

test-install: .venv/test-tools
	$(BIN)/python tools/install_matrix.py

wheels: .venv-wheels/installed
	.venv-wheels/bin/python tools/wheels.py

# The kernels of the wheel for Arm, under emulation. Run `make wheels` first.
test-arm: .venv-arm/installed
	rm -rf $(ARM) && $(PYTHON) -m zipfile -e dist/*aarch64*.whl $(ARM)
	cp -r tests examples pyproject.toml $(ARM)
	cd $(ARM) && qemu-aarch64 -L $(CURDIR)/.venv-arm/aarch64-conda-linux-gnu/sysroot \
		-E PYTHONPATH=$(CURDIR)/.venv-arm/site $(CURDIR)/.venv-arm/bin/python3.11 -m pytest -q \
		tests/core/test_bad_input.py tests/optimizers/test_contract.py \
		tests/rules/test_known_values.py -k fused $(ARGS)

lint: .venv/test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Runs in a copy of the package, so that the everyday library stays as it is.
sanitize: .venv/test-tools
	rm -rf $(SANITIZED) && mkdir -p $(SANITIZED) && cp -r tf_sparse_opt tests pyproject.toml $(SANITIZED)
	$(CXX) $$(cat $(KERNELS)/compile_flags.txt) $(SANITIZERS) -fPIC -shared -I. $(KERNELS)/*/*.cc \
		-o $(SANITIZED)/$(KERNELS)/libtso_kernels.so
	$(SANITIZED_PYTEST) tests/kernels tests/tables tests/keys \
		tests/layers/test_embedding_bag.py -k "test_kernels or test_threads or test_bag_ops or empty or prepared \
		or every_kernel or (fused and (dense_optimizer or drawn_bags or 16_bit or drawn_histories))"
	export TSO_CUDA=1 TSO_CUDA_FLAGS="$(SANITIZERS)" TSO_EXAMPLES=$${TSO_EXAMPLES:-25} && \
		$(SANITIZED_PYTEST) tests/cuda/test_runs.py tests/cuda/test_lookups.py \
		tests/optimizers/test_contract.py tests/core/test_16_bit.py tests/core/test_bad_input.py \
		tests/layers/test_embedding_bag.py -k "cuda and not legacy"

# TensorFlow's usual allocator cuts all tensors from a few large blocks, in which no access is out of
# bounds. Calls of CUDA's API are left to the tests, since the filter by name does not apply to them.
sanitize-gpu: .venv/cuda-libraries
	TSO_GPU=1 TF_GPU_ALLOCATOR=cuda_malloc $(COMPUTE_SANITIZER) --tool memcheck --error-exitcode 1 \
		--kernel-name kns=tso_ --padding 1024 --report-api-errors no --launch-timeout 0 \
		$(BIN)/python -m pytest -q -k cuda $(ARGS)

stress: .venv/test-tools
	$(BIN)/pytest -q tests/stress

bench: .venv/test-tools .venv-addons/installed .venv-torch/installed .venv-tfra/installed
	$(BIN)/python benchmarks/pooled.py --torch .venv-torch/bin/python
	$(BIN)/python benchmarks/keys.py --tfra .venv-tfra/bin/python
	$(BIN)/python benchmarks/increments.py
	$(BIN)/python benchmarks/clusters.py
	$(BIN)/python benchmarks/first_step.py
	$(BIN)/python benchmarks/defaults.py
	$(BIN)/python benchmarks/peers.py --addons .venv-addons/bin/python --torch .venv-torch/bin/python
	$(BIN)/python benchmarks/fit_steps.py
	TF_ENABLE_ONEDNN_OPTS=1 $(BIN)/python benchmarks/whole_fit.py
	$(BIN)/python benchmarks/lookups.py
	$(BIN)/python benchmarks/updates.py
	$(BIN)/python benchmarks/large_tables.py

bench-gpu: .venv/cuda-libraries .venv-torch-cuda/installed
	$(BIN)/python benchmarks/on_gpu.py --torch .venv-torch-cuda/bin/python $(ARGS)

clean:
	rm -rf .venv* build dist out *.egg-info $(KERNELS)/*.so

.venv/installed: pyproject.toml setup.py $(wildcard $(addprefix $(KERNELS)/,cpu/* math/* tf/* *.txt))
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

.venv/cuda-libraries: .venv/test-tools
	$(BIN)/pip install --quiet 'tensorflow[and-cuda]'
	touch $@

.venv-addons/installed:
	$(or $(ADDONS_PYTHON),$(error TensorFlow Addons needs Python 3.10 or 3.11: set ADDONS_PYTHON)) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile tensorflow==2.15.1 tensorflow-addons==0.23.0 pytest
	touch $@

# It is built against the headers of TensorFlow 2.22, whose libraries hold XLA's compiler for GPUs.
$(GPU_COMPILER): tools/gpu/compile_for_a100.cc .venv/test-tools
	mkdir -p $(@D) && T=$$(echo $(CURDIR)/.venv/lib/*/site-packages/tensorflow) && \
	$(CXX) -std=c++17 -O0 -w -DNDEBUG -DEIGEN_MAX_ALIGN_BYTES=64 -I$$T/include $(foreach d, \
		llvm-project/llvm/include llvm-project/mlir/include highwayhash com_googlesource_code_re2 \
		farmhash_archive/src,-I$$T/include/external/$(d)) $< -o $@ -pthread -fuse-ld=gold -L$$T \
		-l:libtensorflow_cc.so.2 -l:libtensorflow_framework.so.2 -Wl,-rpath,$$T,--allow-shlib-undefined

gcc_for = micromamba create --quiet --yes --prefix $(CURDIR)/$(@D)/gcc/$(1) --channel conda-forge \
	gxx_impl_linux-$(2)=15 sysroot_linux-$(2)=2.17

.venv-wheels/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile ziglang==0.17.1 'auditwheel>=6.4' build patchelf
	$(call gcc_for,x86_64,64)
	$(call gcc_for,aarch64,aarch64)
	touch $@

.venv-arm/installed:
	micromamba create --quiet --yes --no-pyc --prefix $(CURDIR)/$(@D) --platform linux-aarch64 \
		--channel conda-forge python=3.11 sysroot_linux-aarch64=2.28 libstdcxx
	$(PYTHON) -m pip install --quiet --no-compile --target $(@D)/site --only-binary :all: \
		--python-version 3.11 $(foreach v,_2_28 _2_27 _2_17 2014,--platform manylinux$(v)_aarch64) \
		'tensorflow<2.23' 'keras<3.17' tf-keras pytest hypothesis
	touch $@

.venv-tfra/installed:
	$(or $(ADDONS_PYTHON),$(error TFRA needs Python 3.10 or 3.11: set ADDONS_PYTHON)) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile tensorflow==2.16.2 tf-keras==2.16.0 \
		tensorflow-recommenders-addons==0.8.1
	touch $@

.venv-torch/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile torch==2.13.0 fbgemm-gpu-cpu==1.8.0 numpy
	touch $@

# These releases have run on an H100. Their builds on PyPI are those for CUDA.
.venv-torch-cuda/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile torch==2.11.0 fbgemm-gpu==1.6.0 numpy
	touch $@
