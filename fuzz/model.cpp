// Loads any bytes as a model and runs it under both plans. The only allowed failure is rushlight::Error.
#include <ATen/Parallel.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "rushlight/memory.h"
#include "rushlight/random_inputs.h"

namespace rushlight {
namespace {

// An endless Loop is a valid model, so each run is cancelled after a while.
class Deadline {
 public:
  std::stop_token token() const { return source_.get_token(); }

 private:
  std::stop_source source_;
  std::jthread timer_{[this](const std::stop_token& done) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait_for(lock, done, std::chrono::milliseconds(200), [] { return false; });
    source_.request_stop();
  }};
};

// A seed carries its inputs as the defaults of its graph's inputs. They are fed, so that nothing folds them.
Feeds take_inputs(Graph& graph) {
  Feeds feeds;
  std::erase_if(graph.initializers, [&](const Constant& initializer) {
    const auto input = std::ranges::find(graph.inputs, initializer.name, &ValueInfo::name);
    if (input != graph.inputs.end()) input->type = Type::of(feeds[input->name] = initializer.value);
    return input != graph.inputs.end();
  });
  return feeds;
}

void try_model(std::string_view bytes, PlanKind plan) {
  try {
    Model model = Model::from_bytes(bytes);
    Feeds feeds = take_inputs(model.graph);
    const Session session(std::move(model), {.plan = plan});
    add_random_inputs(feeds, session, {});
    const Deadline deadline;
    session.run(feeds, {.stop = deadline.token()});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace
}  // namespace rushlight

extern "C" RUSHLIGHT_API int LLVMFuzzerInitialize(int* /*count*/, char*** /*words*/) {
  at::set_num_threads(1);
  rushlight::limit_libtorch_allocations();
  return 0;
}

extern "C" RUSHLIGHT_API int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  for (const auto plan : {rushlight::PlanKind::kPlain, rushlight::PlanKind::kFast})
    rushlight::try_model({data, size}, plan);
  return 0;
}
