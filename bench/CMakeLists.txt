# It takes the library's objects themselves, since it reaches below the public API.
add_executable(rushlight_scaling scaling.cpp)
target_link_libraries(rushlight_scaling PRIVATE rushlight_settings ${rushlight_parts})
