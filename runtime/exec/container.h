// The limits that Linux's control groups put on this process.
#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>

#include "rushlight/api.h"

namespace RUSHLIGHT_API rushlight {

struct ContainerLimits {
  std::optional<double> cores;
  std::optional<size_t> memory_bytes;
};

/// The tightest limits among the process's groups and their ancestors, in version 1 or 2. `root` holds proc and sys.
ContainerLimits container_limits(const std::filesystem::path& root = "/");

}  // namespace RUSHLIGHT_API rushlight
