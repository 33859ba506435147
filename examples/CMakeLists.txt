# This folder is also a project of its own, against an installed rushlight or one that is fetched from git.
cmake_minimum_required(VERSION 4.4)
project(rushlight_examples LANGUAGES CXX)

if(RUSHLIGHT_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(rushlight GIT_REPOSITORY "${RUSHLIGHT_GIT_URL}" GIT_TAG main)
  FetchContent_MakeAvailable(rushlight)
elseif(PROJECT_IS_TOP_LEVEL)
  find_package(rushlight REQUIRED)
endif()

foreach(name IN ITEMS embed parity_test generate)
  add_executable(example_${name} ${name}.cpp)
  target_link_libraries(example_${name} PRIVATE rushlight::rushlight)
endforeach()
add_library(example_operators MODULE operators.cpp)
target_link_libraries(example_operators PRIVATE rushlight::rushlight)
