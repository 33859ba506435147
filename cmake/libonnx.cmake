# The target `onnx`: libonnx, built from its source package on PyPI and linked statically. The version is exact, since
# the kernels were checked against its schemas. docs/building.md says how to move to another, and how to build offline.
include(FetchContent)
set(onnx_version 1.24.0)

set(Python_FIND_STRATEGY LOCATION)
find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(protobuf CONFIG REQUIRED)

# When pip builds rushlight, it hides itself from the build through PYTHONPATH, which -E ignores.
FetchContent_Declare(onnx SYSTEM
  DOWNLOAD_COMMAND "${Python_EXECUTABLE}" -E -m pip download --quiet --no-deps --no-binary onnx onnx==${onnx_version}
  COMMAND tar xf onnx-${onnx_version}.tar.gz --strip-components=1 -C <SOURCE_DIR>)

block()
  # Protobuf aborts a process that defines a message twice, and the host may have a libonnx of its own.
  set(ONNX_NAMESPACE rushlight_onnx)
  set(ONNX_ML ON)
  set(ONNX_INSTALL OFF)
  set(BUILD_SHARED_LIBS OFF)
  set(CMAKE_COMPILE_WARNING_AS_ERROR OFF)
  set(Python3_EXECUTABLE "${Python_EXECUTABLE}")
  FetchContent_MakeAvailable(onnx)
endblock()
FetchContent_GetProperties(onnx SOURCE_DIR onnx_source)
target_compile_definitions(onnx PUBLIC __ONNX_NO_DOC_STRINGS) # Each process would copy them as it starts.

execute_process(COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/gguf_codebooks.py" "${onnx_source}"
  OUTPUT_VARIABLE codebooks COMMAND_ERROR_IS_FATAL ANY)
file(CONFIGURE OUTPUT generated/gguf_codebooks.inc CONTENT "${codebooks}")
