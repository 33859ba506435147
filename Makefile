# Thin wrappers over the CMake presets. Each target creates the environment that it needs.

CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
BIN := .env/bin
PEER_PYTHON := PYTHONPATH="$(CURDIR)/build/python" .peers/bin/python
FUZZ_SECONDS ?= 1200
PROGRAM := build/bin/rushlight
# The environment's GCC searches this folder by itself; clang must be told.
CLANG_FLAGS := -fPIC -fopenmp -pthread -idirafter"$(CURDIR)/.env/include"
CXX_FILES = $(shell find support runtime ops kernels fast toolkit cli python examples fuzz tests bench cmake -name '*.cpp' -o -name '*.h')

.PHONY: build all demo test peer-test bench package package-test cuda-archive sanitize races fuzz lint format docs clean

build: build/build.ninja
	$(BIN)/cmake --build --preset default --parallel $(JOBS)

demo: build
	@echo "Which iris has sepals of 5.1 by 3.5 cm and petals of 1.4 by 0.2 cm?"
	$(PROGRAM) run models/iris.onnx -i 'flowers=[[5.1,3.5,1.4,0.2]]'

all: build/build.ninja
	$(BIN)/cmake --build --preset all --parallel $(JOBS)

test: all
	$(BIN)/ctest --preset default

# The tests that need other runtimes: of the Python module, and differential ones. ARGS="--draws 2000" makes a long run.
peer-test: all .peers/.ready
	$(PEER_PYTHON) -m pytest -q tests $(ARGS)

# ARGS="resnet50 bert" chooses workloads; ARGS=--help lists the options.
bench: all .peers/.ready
	$(PEER_PYTHON) -m bench.run $(ARGS)

# MKL loads the kernels for the processor at run time.
package: all
	rm -rf build/rushlight
	$(BIN)/cmake --install build --prefix build/rushlight --strip > /dev/null
	$(BIN)/python packaging/bundle.py build/rushlight build/rushlight.tar.gz \
		--also 'libmkl_def.so.*' 'libmkl_avx*.so.*' 'libmkl_mc3.so.*' 'libmkl_vml_*.so.*'

# Uses each form of the package from outside the checkout. It builds the last commit three times.
package-test: package
	packaging/check_packages.sh archive find_package fetch_content wheel pip_git

cuda-archive: .env/.ready .torch/.ready
	$(BIN)/cmake --preset cuda
	$(BIN)/cmake --build --preset cuda --parallel $(JOBS)
	rm -rf build/rushlight-cuda
	$(BIN)/cmake --install build/cuda --prefix build/rushlight-cuda --strip > /dev/null
	mkdir $(addprefix build/rushlight-cuda/,cases models python)
	cp build/cuda/bin/rushlight_tests build/rushlight-cuda/bin
	cp -rL build/cuda/python/rushlight build/rushlight-cuda/python
	cp -r $(addprefix build/cuda/official_cases/,node simple) build/rushlight-cuda/cases
	rm -r build/rushlight-cuda/cases/node/test_image_decoder_*
	cp models/networks.py build/rushlight-cuda/models
	cp packaging/check_cuda.py tests/python/test_cuda.py build/rushlight-cuda
	$(BIN)/python packaging/bundle.py build/rushlight-cuda build/rushlight-cuda.tar.xz --without 'libtorch*' 'libc10*'

build/sanitize/build.ninja build/races/build.ninja: .env/.ready
	$(BIN)/cmake --preset $(notdir $(@D))
	touch $@

sanitize races: %: build/%/build.ninja
	$(BIN)/cmake --build --preset $@ --parallel $(JOBS)
	$(BIN)/ctest --preset $@

fuzz: build/sanitize/build.ninja all
	$(BIN)/cmake --build --preset sanitize --parallel $(JOBS) --target fuzz_model fuzz_values
	fuzz/run.sh $(FUZZ_SECONDS)

lint: .env/.ready .peers/.ready
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/python cmake/check_includes.py
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy --python-executable .peers/bin/python
	$(BIN)/cmake --preset lint --log-level ERROR
	$(BIN)/cmake --build build/lint --target onnx_proto_headers
	$(BIN)/clang-22 -x c++-header -std=c++23 -O2 -DNDEBUG $(CLANG_FLAGS) -fpch-instantiate-templates \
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
.torch/.ready: packaging/environment.yml
.env/.ready .peers/.ready .torch/.ready:
	@test -n "$(CONDA)" || { echo "Install micromamba, mamba or conda first." >&2; exit 1; }
	rm -rf $(@D)
	"$(CONDA)" env create --yes --quiet --prefix "$(CURDIR)/$(@D)" --file $<
	touch $@
