#pragma once

#include <ATen/core/Generator.h>

#include <atomic>
#include <functional>
#include <map>
#include <optional>
#include <stop_token>

#include "rushlight/model.h"

namespace RUSHLIGHT_API rushlight {

class Call;

enum class PlanKind : uint8_t {
  kFast,   ///< The graph after folding and fusion.
  kPlain,  ///< One kernel a node: the definition of what a model means.
};

enum class Precision : uint8_t {
  kModel,     ///< The types that the model declares.
  kFloat64,   ///< Every floating-point value is held as a double. A Cast still rounds.
  kFloat16,   ///< Each node's floats are rounded to float16, as in a converted model. It is no faster.
  kBFloat16,  ///< Products with constant weights round their operands to bfloat16 and sum in float.
  kTF32,      ///< On CUDA, products and convolutions of floats may use TF32.
};

/// Sees each node of the plan, at any depth. Under the fast plan, a fused node stands for several of the model's, and
/// a compiled Loop or Scan does not show its body.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void before(const Node& /*node*/, const Call& /*call*/) {}
  virtual void after(const Node& /*node*/, const Call& /*call*/) {}
  /// The fast kernel of the running node cannot take its inputs, so a more general one is going to.
  virtual void declined(const Node& /*node*/) {}
};

/// While it exists, the runs on this thread ask `is_wanted` about ten times a second whether to stop. It serves a
/// host that can look for signals only on that thread, as Python.
class Interruption {
 public:
  explicit Interruption(std::function<bool()> is_wanted);
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption();

  /// Null if this thread has none.
  static Interruption* current();
  /// Any thread may call it.
  bool has_happened();

 private:
  std::function<bool()> is_wanted_;
  Interruption* outer_;
  int64_t next_question_ = 0;
  std::atomic<bool> has_happened_ = false;
};

/// The state of one run.
class Context {
 public:
  /// A subgraph that is running.
  struct Scope {
    const Node* owner = nullptr;
    std::optional<int64_t> iteration;
  };

  at::Device device = at::kCPU;
  Precision precision = Precision::kModel;
  Observer* observer = nullptr;
  std::stop_token stop;
  /// The nodes that are running, outermost first. Kept only for an observer.
  std::vector<Scope> scopes;

  at::TensorOptions options(at::ScalarType dtype) const { return at::TensorOptions(dtype).device(device); }
  void check_cancelled() const {
    require(!stop.stop_requested() && !(interruption_ && interruption_->has_happened()), "the run was cancelled");
  }
  void begin_iteration(int64_t iteration) {
    check_cancelled();
    if (!scopes.empty()) scopes.back().iteration = iteration;
  }
  void note_decline() const {
    if (observer && !scopes.empty()) observer->declined(*scopes.back().owner);
  }
  /// A host generator that lasts for this run and belongs to `owner`, which is any stable address.
  at::Generator generator(const void* owner, std::optional<float> seed);

 private:
  Interruption* interruption_ = Interruption::current();
  std::map<const void*, at::Generator> generators_;
};

}  // namespace RUSHLIGHT_API rushlight
