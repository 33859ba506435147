# Installing, the CMake package, and the archive. An installed prefix can be moved.
include(CMakePackageConfigHelpers)

set(installed rushlight)
foreach(target IN ITEMS rushlight_cli rushlight_image_codec)
  if(TARGET ${target})
    install(TARGETS ${target} RUNTIME DESTINATION bin LIBRARY DESTINATION lib)
    list(APPEND installed ${target})
  endif()
endforeach()
# The build tree has the same layout. A path that had to be rewritten would be padded with entries for the working folder.
set_target_properties(${installed} PROPERTIES
  INSTALL_RPATH "$ORIGIN/../lib" INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
install(TARGETS rushlight EXPORT rushlight LIBRARY DESTINATION lib INCLUDES DESTINATION include)
install(DIRECTORY runtime/include/ toolkit/include/ DESTINATION include)
install(PROGRAMS adapters/onnxruntime_adapter.py DESTINATION share/rushlight)
install(DIRECTORY models/ DESTINATION share/rushlight/models FILES_MATCHING PATTERN "*.onnx" PATTERN "__pycache__" EXCLUDE)

install(EXPORT rushlight NAMESPACE rushlight:: FILE rushlightTargets.cmake DESTINATION lib/cmake/rushlight)
write_basic_package_version_file(rushlightConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/rushlightConfig.cmake "${PROJECT_BINARY_DIR}/rushlightConfigVersion.cmake"
  DESTINATION lib/cmake/rushlight)
