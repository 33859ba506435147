# The package is laid out in build/python, where PYTHONPATH can reach it, and installed into a wheel.
find_package(pybind11 REQUIRED)
find_library(torch_python torch_python REQUIRED HINTS ${torch_libraries} "${TORCH_INSTALL_PREFIX}/lib")

rushlight_add_objects(rushlight_binding python/binding LINK pybind11::module)
set_source_files_properties(binding/session.cpp PROPERTIES COMPILE_DEFINITIONS RUSHLIGHT_VERSION="${PROJECT_VERSION}")
Python_add_library(rushlight_python MODULE WITH_SOABI)
target_link_libraries(rushlight_python PRIVATE rushlight_binding rushlight "${torch_python}")
set_target_properties(rushlight_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY rushlight)

file(GLOB sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" rushlight/*.py* rushlight/py.typed)
file(MAKE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/rushlight")
foreach(source IN LISTS sources)
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/${source}" "${CMAKE_CURRENT_BINARY_DIR}/${source}" SYMBOLIC)
endforeach()

if(SKBUILD)
  foreach(target IN ITEMS rushlight_python rushlight rushlight_image_codec)
    if(TARGET ${target})
      # The second folder is the environment's lib, seen from site-packages.
      set_target_properties(${target} PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../../.." INSTALL_RPATH_USE_LINK_PATH ON)
      install(TARGETS ${target} LIBRARY DESTINATION rushlight)
    endif()
  endforeach()
endif()
