PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
BUILD := build/dev
export PATH := $(BIN):$(PATH)

# The folders, because an editable install lists their files.
SOURCES := CMakeLists.txt $(shell find cmake include src python/binding -type f) \
  $(shell find python/attnkit python/_attnkit_vllm -type d -not -name __pycache__)
CXX_FILES := $(shell find examples include python src tests -name '*.cpp' -o -name '*.cu' -o -name '*.h')
KERNEL_TESTS := $(wildcard tests/python/ops/test_*.py tests/python/gpu/test_*.py) \
  $(patsubst %,tests/python/ascend/test_ascend_%.py,attention cann)

# For a second build of the tests and of attnkit._core, beside the installed one.
CONFIGURE_VARIANT = $(BIN)/cmake -S . -G Ninja -DATTNKIT_CUDA=OFF -DATTNKIT_BUILD_TESTS=ON -DATTNKIT_BUILD_PYTHON=ON \
  -DCMAKE_CXX_COMPILER=$(CXX) -DPython_EXECUTABLE=$(BIN)/python -Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)"
# Python is not built with the sanitizer, whose library has to come first.
SANITIZED_PYTEST = LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest --capture=sys

.PHONY: install demo configure test-build test test-stand-in test-amx test-sanitized test-emulated test-clang test-arm \
  test-arm-clang macos test-packages vllm-environment test-vllm cuda-package cuda gpu-check lint release-check

install: .venv/built .venv/installed

PIP_INSTALL = $(BIN)/pip install --disable-pip-version-check
EDITABLE = --no-build-isolation --config-settings=build-dir=$(BUILD) \
  --config-settings=cmake.define.ATTNKIT_BUILD_TESTS=OFF --editable

# Python sources are used where they lie; a change to the C++ rebuilds what it touches.
.venv/built: pyproject.toml $(SOURCES)
	@echo "==> Installing the build tools in .venv"
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(PIP_INSTALL) --quiet cmake ninja nanobind scikit-build-core
	@echo "==> Compiling the kernels for each instruction set. The first time, that takes minutes."
	@$(PIP_INSTALL) --verbose --no-deps $(EDITABLE) .
	@touch $@

.venv/installed: pyproject.toml | .venv/built
	@echo "==> Installing PyTorch, transformers and the test tools. The first time, that downloads a few GB."
	@$(PIP_INSTALL) $(EDITABLE) '.[dev]'
	@touch $@

demo: install
	@echo "==> Checking each operator against fp64, and timing it beside PyTorch"
	@$(BIN)/attnkit bench --quick
	@echo "Next: run 'source .venv/bin/activate', and pick the guide for your program in README.md."

configure: install
	$(BIN)/cmake -S . -B $(BUILD) -DATTNKIT_BUILD_TESTS=ON

test-build: configure
	$(BIN)/cmake --build $(BUILD)

test: test-build
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure
	$(BIN)/pytest
	$(MAKE) test-stand-in test-amx

# The kernels' tests again, with a quarter of the seeds, on the CUDA kernels as compiled for the host.
test-stand-in: CORE = $(wildcard $(BUILD)/tests/cuda/_core*.so)
test-stand-in: export ATTNKIT_SEED_FACTOR ?= 0.25
test-stand-in:
	$(if $(CORE),ATTNKIT_TEST_CORE=$(CORE) ATTNKIT_TEST_CUDA=stand-in $(SANITIZED_PYTEST) $(KERNEL_TESTS) \
	  $(PYTEST_FLAGS),@echo "This build has no stand-in for a GPU.")

# The same on the AMX kernels, with a stand-in for their instructions.
test-amx: CORE = $(wildcard $(BUILD)/tests/emulation/amx/_core*.so)
test-amx: export ATTNKIT_SEED_FACTOR ?= 0.25
test-amx:
	$(if $(CORE),ATTNKIT_TEST_CORE=$(CORE) $(BIN)/pytest -k amx -m 'not large' $(KERNEL_TESTS) $(PYTEST_FLAGS), \
	  @echo "This build has no stand-in for AMX.")

# The kernels differ mainly in their lanes, so the narrowest and the widest stand for all.
SANITIZED_ISAS ?= portable|$$($(BIN)/python -c 'import attnkit; print(attnkit.isa())')
test-sanitized: install
	$(CONFIGURE_VARIANT) -B build/sanitized -DATTNKIT_SANITIZE="$(SANITIZED_ISAS)"
	$(BIN)/cmake --build build/sanitized --target attnkit_tests _core
	build/sanitized/tests/cpp/attnkit_tests --gtest_brief=1
	ATTNKIT_TEST_CORE="$$(echo build/sanitized/python/binding/_core*.so)" $(SANITIZED_PYTEST) tests/python/robustness/test_fuzz.py

# The AVX-512 kernels' tests, for an x86 CPU that cannot run those instructions.
test-emulated: install
	$(CONFIGURE_VARIANT) -B build/emulated -DATTNKIT_EMULATE_AVX512=ON
	$(BIN)/cmake --build build/emulated
	build/emulated/tests/cpp/attnkit_tests --gtest_brief=1
	ATTNKIT_TEST_CORE="$$(echo build/emulated/python/binding/_core*.so)" $(BIN)/pytest -k avx512

test-clang: export ATTNKIT_SEED_FACTOR ?= 0.25
test-clang: private CXX = clang++
test-clang: install
	$(CONFIGURE_VARIANT) -B build/clang -DCMAKE_COMPILE_WARNING_AS_ERROR=ON
	$(BIN)/cmake --build build/clang
	$(BIN)/ctest --test-dir build/clang --output-on-failure
	ATTNKIT_TEST_CORE="$$(echo build/clang/python/binding/_core*.so)" $(BIN)/pytest $(KERNEL_TESTS) \
	  tests/python/robustness $(PYTEST_FLAGS)

test-arm: export ATTNKIT_SEED_FACTOR ?= 0.1
test-arm: install
	tests/arm/run gcc $(KERNEL_TESTS) $(PYTEST_FLAGS)

# Emulation is slow, so the kernels with the most instructions stand for the others here.
test-arm-clang: export ATTNKIT_SEED_FACTOR ?= 0.1
test-arm-clang: install
	tests/arm/run clang $(KERNEL_TESTS) -k neonmmla $(PYTEST_FLAGS)

macos: install
	tests/macos/build

test-packages: install
	$(BIN)/pytest tests/packaging

# vLLM pins its own PyTorch and transformers. The wheel comes from the build that `make install` has made.
VLLM_VERSION ?= 0.35.0
VLLM_ENV = build/vllm/$(VLLM_VERSION)
VLLM_INSTALL = $(BIN)/uv pip install --quiet --system-certs --python $(VLLM_ENV)/bin/python
vllm-environment: install
	test -x $(VLLM_ENV)/bin/python || $(PYTHON) -m venv --without-pip $(VLLM_ENV)
	$(VLLM_INSTALL) --excludes tests/vllm/gpu_only.txt vllm==$(VLLM_VERSION) pytest setuptools
	rm -f build/vllm/*.whl
	$(BIN)/pip wheel --quiet --no-deps --no-build-isolation --config-settings=build-dir=$(BUILD) -w build/vllm .
	rm -rf build/vllm/start_up && cp -r tests/vllm/start_up build/vllm
	$(VLLM_INSTALL) --reinstall --no-deps build/vllm/*.whl build/vllm/start_up

test-vllm: vllm-environment
	PYTHONDONTWRITEBYTECODE= $(VLLM_ENV)/bin/pytest tests/vllm $(PYTEST_FLAGS)

# The package with CUDA, in build/cuda/package. It downloads nothing: the Python in use has to have nanobind.
# CUDAARCHS names other architectures than the default.
PORTABLE_ONLY ?= OFF
cuda-package:
	cmake -S . -B build/cuda -G Ninja -DATTNKIT_CUDA=ON -DATTNKIT_BUILD_PYTHON=ON -DCMAKE_CXX_COMPILER=$(CXX) \
	  $(if $(CUDAARCHS),-DCMAKE_CUDA_ARCHITECTURES="$(CUDAARCHS)") -DPython_EXECUTABLE="$$(command -v $(PYTHON))" \
	  -Dnanobind_DIR="$$($(PYTHON) -m nanobind --cmake_dir)" -DATTNKIT_PORTABLE_ONLY=$(PORTABLE_ONLY)
	cmake --build build/cuda
	rm -rf build/cuda/package
	cmake --install build/cuda --component python --prefix build/cuda/package
	cp -r python/attnkit build/cuda/package

cuda: cuda-package
	$(PYTHON) tests/cuda/check_machine_code.py build/cuda/package/attnkit/_core*.so

# STAGES chooses among the stages, and RESULTS is the folder for their logs.
RESULTS ?= build/gpu-check
gpu-check: export CUDAARCHS ?= native
gpu-check: PORTABLE_ONLY = ON
gpu-check: cuda-package
	$(PYTHON) tests/cuda/check_on_gpu.py build/cuda/package --results $(RESULTS) --stages $(STAGES) \
	  --tests $(KERNEL_TESTS) tests/python/hf/test_hf_cuda.py

lint: configure
	@clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python .ci/tidy.py $(BUILD)

release-check:
	@.ci/release-check
