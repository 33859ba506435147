find_package(Catch2 3 REQUIRED)
set(Python_FIND_STRATEGY LOCATION)
find_package(Python REQUIRED COMPONENTS Interpreter)

# The conformance suite ships inside the onnx Python package.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import onnx; print(onnx.__path__[0] + '/backend/test/data', end='')"
  OUTPUT_VARIABLE conformance_data COMMAND_ERROR_IS_FATAL ANY)

rushlight_add_objects(rushlight_test_cases tests LINK Catch2::Catch2 hwy::hwy nlohmann_json::nlohmann_json)
set_source_files_properties(paths.cpp TARGET_DIRECTORY rushlight_test_cases PROPERTIES COMPILE_DEFINITIONS
  "WITH_IMAGES=$<BOOL:${RUSHLIGHT_WITH_IMAGES}>;SOURCE_FOLDER=\"${PROJECT_SOURCE_DIR}\";CONFORMANCE_FOLDER=\"${conformance_data}\";PROGRAM=\"$<TARGET_FILE:rushlight_cli>\";EXAMPLE_OPERATORS=\"$<TARGET_FILE:example_operators>\"")
add_executable(rushlight_tests)
target_link_libraries(rushlight_tests PRIVATE rushlight_test_cases rushlight)
add_dependencies(rushlight_tests rushlight_cli example_operators)

foreach(group IN ITEMS runtime memory ops coverage conformance fast device toolkit parity trace cli)
  add_test(NAME ${group} COMMAND rushlight_tests "[${group}]")
endforeach()
add_test(NAME example_embed COMMAND example_embed "${PROJECT_SOURCE_DIR}/models/if.onnx")
set_tests_properties(example_embed PROPERTIES PASS_REGULAR_EXPRESSION "0.6, 0.8")
add_test(NAME example_parity COMMAND example_parity_test)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  foreach(instructions IN ITEMS avx2 sse2)
    add_test(NAME fast_${instructions} COMMAND rushlight_tests "[fast]" --widest ${instructions})
  endforeach()
endif()
