#pragma once

#include <chrono>
#include <ostream>
#include <string>
#include <vector>

#include "rushlight/kernel.h"

namespace RUSHLIGHT_API rushlight {

/// Writes a line for each node: its attributes, its shapes, and the range of what it gave.
class TraceWriter final : public Observer {
 public:
  explicit TraceWriter(std::ostream& out) : out_(&out) {}
  void before(const Node& node, const Call& call) override;
  void after(const Node& node, const Call& call) override;

 private:
  void write(const Node& node, const Call& call, const std::string& results);
  std::ostream* out_;
};

/// Times each node.
class Profiler final : public Observer {
 public:
  struct Cost {
    std::string op;
    int64_t calls = 0;
    double milliseconds = 0;  ///< Without the time of nodes in subgraphs.
    int64_t declines = 0;     ///< The calls that the fast kernel left to a more general one.
  };

  void before(const Node& node, const Call& call) override;
  void after(const Node& node, const Call& call) override;
  void declined(const Node& node) override;

  /// By operator, the costliest first.
  std::vector<Cost> costs() const;
  /// In the Trace Event format that chrome://tracing and Perfetto open.
  std::string chrome_trace() const;

 private:
  using Microseconds = std::chrono::duration<double, std::micro>;
  struct Event {
    std::string op;
    std::string name;
    std::string inputs;
    Microseconds start{};
    Microseconds duration{};
    Microseconds in_children{};
    bool has_declined = false;
  };

  std::chrono::steady_clock::time_point origin_ = std::chrono::steady_clock::now();
  std::vector<Event> events_;
  std::vector<size_t> running_;
};

}  // namespace RUSHLIGHT_API rushlight
