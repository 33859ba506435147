# The target `torch`, from PyPI's package. Its own CMake files would ask for a CUDA toolkit, which nothing here needs,
# and would put its protobuf, fmt and oneDNN headers ahead of ours.
set(torch_headers "${PROJECT_BINARY_DIR}/torch_headers")
file(MAKE_DIRECTORY "${torch_headers}")
foreach(folder IN ITEMS ATen c10 caffe2 torch)
  file(CREATE_LINK "${RUSHLIGHT_TORCH_PACKAGE}/include/${folder}" "${torch_headers}/${folder}" SYMBOLIC)
endforeach()

# Nothing names a symbol of libtorch.so, but it is what loads the CUDA kernels.
set(torch_libraries "${RUSHLIGHT_TORCH_PACKAGE}/lib")
add_library(torch INTERFACE IMPORTED)
target_include_directories(torch SYSTEM INTERFACE "${torch_headers}")
target_link_libraries(torch INTERFACE
  "-Wl,--push-state,--no-as-needed,${torch_libraries}/libtorch.so,--pop-state"
  "${torch_libraries}/libtorch_cpu.so" "${torch_libraries}/libc10.so")
target_link_options(torch INTERFACE LINKER:--allow-shlib-undefined)
