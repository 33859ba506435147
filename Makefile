# Thin wrappers over the CMake presets. Each target creates the environment that it needs.

CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
BIN := .env/bin
PEER_PYTHON := .peers/bin/python
PROGRAM := build/bin/rushlight
# The environment's GCC searches this folder by itself; clang must be told.
CLANG_FLAGS := -fPIC -fopenmp -pthread -idirafter"$(CURDIR)/.env/include"
CXX_FILES = $(shell find runtime ops toolkit cli tests cmake -name '*.cpp' -o -name '*.h')

.PHONY: build demo test differential bench lint format docs clean

build: build/build.ninja
	$(BIN)/cmake --build --preset default --parallel $(JOBS)

demo: build
	@echo "Which iris has sepals of 5.1 by 3.5 cm and petals of 1.4 by 0.2 cm?"
	$(PROGRAM) run models/iris.onnx -i 'flowers=[[5.1,3.5,1.4,0.2]]'

test: build/build.ninja
	$(BIN)/cmake --build --preset all --parallel $(JOBS)
	$(BIN)/ctest --preset default

# ARGS="--draws 2000" makes a long run.
differential: build .peers/.ready
	$(PEER_PYTHON) -m pytest -q tests/differential $(ARGS)

# ARGS="resnet50 bert" chooses workloads; ARGS=--help lists the options.
bench: build .peers/.ready
	$(PEER_PYTHON) -m bench.run $(ARGS)

lint: .env/.ready .peers/.ready
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy --python-executable $(PEER_PYTHON)
	$(BIN)/cmake --preset lint --log-level ERROR
	$(BIN)/clang-22 -x c++-header -std=c++20 -O2 -DNDEBUG $(CLANG_FLAGS) -fpch-instantiate-templates \
		cmake/pch.h -o build/lint/pch
	@printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | xargs -P $(JOBS) -n 1 $(BIN)/clang-tidy --quiet -p build/lint \
		$(addprefix --extra-arg=,$(CLANG_FLAGS) -include-pch "$(CURDIR)/build/lint/pch")

format: .env/.ready
	@$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff format

# The table at the end of docs/operators.md comes from the registry.
docs: build
	{ sed '/^| domain |/,$$d' docs/operators.md && $(PROGRAM) ops --markdown; } > build/operators.md
	mv build/operators.md docs/operators.md

clean:
	rm -rf build

build/build.ninja: .env/.ready
	$(BIN)/cmake --preset default
	touch $@

.env/.ready: environment.yml
.peers/.ready: bench/environment.yml
.env/.ready .peers/.ready:
	@test -n "$(CONDA)" || { echo "Install micromamba, mamba or conda first." >&2; exit 1; }
	rm -rf $(@D)
	"$(CONDA)" env create --yes --quiet --prefix "$(CURDIR)/$(@D)" --file $<
	touch $@
