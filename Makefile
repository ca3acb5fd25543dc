PYTHON ?= python3
BUILD := build/dev
export PATH := $(CURDIR)/.venv/bin:$(PATH)

SOURCES := CMakeLists.txt $(shell find cmake include src python/binding -type f)
INSTALL := .venv/bin/pip install --no-build-isolation --config-settings=build-dir=$(BUILD)

.PHONY: install demo test release-check

install: .venv/installed

# The first install brings the development extras; later ones only rebuild.
.venv/installed: pyproject.toml $(SOURCES)
	test -d .venv || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet cmake ninja nanobind scikit-build-core
	$(INSTALL) --config-settings=cmake.define.ATTNKIT_BUILD_TESTS=OFF --editable '.[dev]' $(if $(wildcard $@),--quiet)
	touch $@

demo: install
	.venv/bin/attnkit bench --quick

test: install
	.venv/bin/cmake -S . -B $(BUILD) -DATTNKIT_BUILD_TESTS=ON
	.venv/bin/cmake --build $(BUILD)
	.venv/bin/ctest --test-dir $(BUILD) --output-on-failure
	.venv/bin/pytest
