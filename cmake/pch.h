#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <absl/strings/str_join.h>

#include <filesystem>
#include <format>
#include <map>
#include <ranges>
#include <span>
#include <stop_token>
#include <variant>
