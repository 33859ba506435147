#include "runtime/exec/container.h"

#include <algorithm>
#include <fstream>
#include <vector>

namespace rushlight {
namespace {

namespace fs = std::filesystem;

// A file that sets no limit is absent, or holds "max" or -1.
std::vector<size_t> positive_numbers_in(const fs::path& path) {
  std::ifstream file(path);
  std::vector<size_t> numbers;
  for (int64_t number = 0; file >> number && number > 0;) numbers.push_back(static_cast<size_t>(number));
  return numbers;
}

template <class T>
void tighten(std::optional<T>& limit, T other) {
  limit = std::min(limit.value_or(other), other);
}

void add_group(ContainerLimits& limits, const fs::path& group) {
  for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
    for (const size_t bytes : positive_numbers_in(group / name)) tighten(limits.memory_bytes, bytes);
  }
  std::vector<size_t> quota_and_period;
  for (const char* name : {"cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"})
    std::ranges::copy(positive_numbers_in(group / name), std::back_inserter(quota_and_period));
  if (quota_and_period.size() == 2)
    tighten(limits.cores, static_cast<double>(quota_and_period[0]) / static_cast<double>(quota_and_period[1]));
}

}  // namespace

ContainerLimits container_limits(const fs::path& root) {
  ContainerLimits limits;
  std::ifstream groups(root / "proc/self/cgroup");
  // Each line is number:controllers:path. Version 2 names no controllers, and version 1 has a folder for them.
  for (std::string number, controllers, path;
       std::getline(groups, number, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    // A container may see its own group as the topmost, whatever the path says.
    fs::path group = root / "sys/fs/cgroup" / controllers;
    add_group(limits, group);
    for (const fs::path& part : fs::path(path).relative_path()) add_group(limits, group /= part);
  }
  return limits;
}

}  // namespace rushlight
