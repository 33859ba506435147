#include "fast/fused/operators.h"

namespace rushlight::fast {

Kernel or_else(Attempt attempt, Kernel general) {
  return [attempt = std::move(attempt), general = std::move(general)](Call& call) {
    if (attempt(call)) return;
    call.context().note_decline();
    general(call);
  };
}

Kernel or_original(const Node& fused, const Target& target, Attempt attempt) {
  return or_else(std::move(attempt), [original = Plan(fused.attr<Graph>("original"), target)](Call& call) {
    std::vector<Value> inputs;
    inputs.reserve(call.input_count());
    for (size_t i = 0; i < call.input_count(); ++i) inputs.push_back(call.take(i));
    try {
      std::vector<Value> outputs = original.run(std::move(inputs), call.context());
      for (size_t i = 0; i < outputs.size(); ++i) call.set(i, std::move(outputs[i]));
    } catch (const Error& error) {
      throw LocatedError(error.what());
    }
  });
}

}  // namespace rushlight::fast
