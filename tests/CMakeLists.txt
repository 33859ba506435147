find_package(Catch2 3 REQUIRED)
set(Python_FIND_STRATEGY LOCATION)
find_package(Python REQUIRED COMPONENTS Interpreter)

# The conformance suite ships inside the onnx Python package.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import onnx; print(onnx.__path__[0] + '/backend/test/data', end='')"
  OUTPUT_VARIABLE conformance_data COMMAND_ERROR_IS_FATAL ANY)

rushlight_add_objects(rushlight_test_cases tests LINK Catch2::Catch2 hwy::hwy nlohmann_json::nlohmann_json)
set_source_files_properties(paths.cpp TARGET_DIRECTORY rushlight_test_cases PROPERTIES COMPILE_DEFINITIONS
  "SOURCE_FOLDER=\"${PROJECT_SOURCE_DIR}\";CONFORMANCE_FOLDER=\"${conformance_data}\";PROGRAM=\"$<TARGET_FILE:rushlight_cli>\"")
add_executable(rushlight_tests)
target_link_libraries(rushlight_tests PRIVATE rushlight_test_cases rushlight)
add_dependencies(rushlight_tests rushlight_cli)

foreach(group IN ITEMS runtime ops coverage conformance fast toolkit cli)
  add_test(NAME ${group} COMMAND rushlight_tests "[${group}]")
endforeach()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  foreach(instructions IN ITEMS avx2 sse2)
    add_test(NAME fast_${instructions} COMMAND rushlight_tests "[fast]" --widest ${instructions})
  endforeach()
endif()
