find_package(Catch2 3 REQUIRED)

set(conformance_data "${PROJECT_BINARY_DIR}/official_cases")
add_custom_command(OUTPUT "${conformance_data}/complete"
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/ops/write_official_cases.py" "${conformance_data}"
  DEPENDS ops/write_official_cases.py "${onnx_source}/VERSION_NUMBER" COMMENT "Writing ONNX's test suite")
add_custom_target(official_cases DEPENDS "${conformance_data}/complete")

rushlight_add_objects(rushlight_test_support tests EXCLUDE "/tests/[a-z]+/[^/]+$" LINK Catch2::Catch2 hwy::hwy)
rushlight_add_objects(rushlight_test_cases tests EXCLUDE "/tests/(kernels/)?[^/]+$"
  LINK Catch2::Catch2 nlohmann_json::nlohmann_json)
set_source_files_properties(paths.cpp TARGET_DIRECTORY rushlight_test_support PROPERTIES COMPILE_DEFINITIONS
  "WITH_ONEDNN=$<BOOL:${RUSHLIGHT_WITH_ONEDNN}>;WITH_IMAGES=$<BOOL:${RUSHLIGHT_WITH_IMAGES}>;SOURCE_FOLDER=\"${PROJECT_SOURCE_DIR}\";CONFORMANCE_FOLDER=\"${conformance_data}\";PROGRAM=\"$<TARGET_FILE:rushlight_cli>\";EXAMPLE_OPERATORS=\"$<TARGET_FILE:example_operators>\"")
add_executable(rushlight_tests)
target_link_libraries(rushlight_tests PRIVATE rushlight_test_cases rushlight_test_support rushlight)
add_dependencies(rushlight_tests rushlight_cli example_operators official_cases)

# The library does not export its kernels, so their tests take its objects.
rushlight_add_objects(rushlight_kernel_cases tests/kernels LINK Catch2::Catch2)
add_executable(rushlight_kernel_tests)
target_link_libraries(rushlight_kernel_tests PRIVATE rushlight_kernel_cases rushlight_test_support ${rushlight_parts})

add_test(NAME kernels COMMAND rushlight_kernel_tests)
foreach(group IN ITEMS runtime memory ops coverage conformance fast device toolkit parity trace cli)
  add_test(NAME ${group} COMMAND rushlight_tests "[${group}]")
endforeach()
file(STRINGS "${onnx_source}/VERSION_NUMBER" linked_version)
add_test(NAME schemas COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/ops/schemas.py" check ${linked_version})
add_test(NAME example_embed COMMAND example_embed "${PROJECT_SOURCE_DIR}/models/if.onnx")
set_tests_properties(example_embed PROPERTIES PASS_REGULAR_EXPRESSION "0.6, 0.8")
add_test(NAME example_parity COMMAND example_parity_test)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  foreach(instructions IN ITEMS avx2 sse2)
    add_test(NAME fast_${instructions} COMMAND rushlight_tests "[fast]" --widest ${instructions})
    add_test(NAME kernels_${instructions} COMMAND rushlight_kernel_tests --widest ${instructions})
  endforeach()
endif()
