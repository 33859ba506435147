name: rushlight
channels:
  - conda-forge
dependencies:
  # Libraries
  - libtorch=2.13.0=cpu_mkl* # The newest that has a torchvision, which the benchmark needs in the same process.
  - libprotobuf
  - onednn=3.13.4=omp*
  - libhwy
  - libvips
  - expat # These two complete the headers and pkg-config files of libvips.
  - glib
  - imagemagick
  - libzip
  - libutf8proc
  - re2
  - oniguruma
  - nlohmann_json
  - cli11
  - spdlog
  - indicators
  - catch2>=3
  - pybind11
  # Tools
  - gxx=16
  - cmake>=4.4
  - ninja
  - ccache
  - pkg-config
  - patchelf
  - clang-tools=22
  - clang-22 # The built-in headers that clang-tidy needs.
  - compiler-rt22 # The sanitizers and the fuzzers.
  - ruff
  - mypy
  # Python: the module, the model scripts and the ONNX conformance suite
  - python=3.11
  - pip
  - scikit-build-core
  - pytorch=2.13.0=cpu_mkl*
  - ml_dtypes<0.7 # From 0.7 on, the cases that it computes expect 0 of a float beyond int4, which is undefined.
  - protobuf
  - pip:
      - onnx[reference]==1.24.0
