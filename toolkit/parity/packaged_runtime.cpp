// The runtimes of python/rushlight/runtimes.py, in the user's own Python. That file describes the protocol.
#include "rushlight/files.h"
#include "rushlight/parity.h"
#include "rushlight/value_files.h"
#include "support/text.h"
#include "toolkit/parity/process.h"

namespace rushlight::parity {
namespace {

constexpr std::string_view kScript =
#include "runtimes_script.inc"
    ;

void flatten(const std::string& key, const Value& value, std::vector<Constant>& arrays) {
  if (value.is_sequence()) {
    const std::vector<Value>& items = value.sequence().items;
    arrays.push_back({key + "/length", int_scalar(std::ssize(items))});
    for (size_t i = 0; i < items.size(); ++i) flatten(text("{}/{}", key, i), items[i], arrays);
  } else if (value.is_map()) {
    arrays.push_back({key + "/keys", value.map().keys});
    arrays.push_back({key + "/values", value.map().values});
  } else if (!value.is_none()) {
    arrays.push_back({key, value});
  }
}

Value gather(const std::string& key, const Feeds& arrays) {
  if (arrays.contains(key)) return arrays.at(key);
  if (arrays.contains(key + "/keys")) return Map{arrays.at(key + "/keys"), arrays.at(key + "/values")};
  if (!arrays.contains(key + "/length")) return {};
  Sequence sequence;
  for (int64_t i = 0; i < to_int(arrays.at(key + "/length").tensor()); ++i)
    sequence.items.push_back(gather(text("{}/{}", key, i), arrays));
  return sequence;
}

void run_script(const PackagedRuntime& runtime, const std::string& action, const Workplace& place,
                const std::stop_token& stop) {
  write_file(place / "runtimes.py", kScript);
  Names words{runtime.python, place / "runtimes.py", action, runtime.name};
  words.insert(words.end(), runtime.options.begin(), runtime.options.end());
  try {
    run_process(std::move(words), runtime.name, place, stop);
  } catch (const Error&) {
    if (std::filesystem::exists(place / "error")) fail("{}", read_file(place / "error"));
    throw;
  }
}

}  // namespace

std::string PackagedRuntime::describe(const std::stop_token& stop) const {
  const Workplace place;
  run_script(*this, "describe", place, stop);
  return read_file(place / "description");
}

Runtime PackagedRuntime::runtime(std::stop_token stop) const {
  return [self = *this, stop = std::move(stop)](const Model& model, const Feeds& feeds) {
    const Workplace place;
    model.save(place / "model.onnx");
    Strings names{.shape = {std::ssize(feeds)}};
    Sequence inputs;
    for (const auto& [input, value] : feeds) {
      names.items.push_back(input);
      inputs.items.push_back(value);
    }
    std::vector<Constant> arrays{{"names", names}};
    flatten("inputs", inputs, arrays);
    save_npz(place / "inputs.npz", arrays);
    run_script(self, "run", place, stop);
    return gather("outputs", load_npz(place / "outputs.npz")).sequence().items;
  };
}

}  // namespace rushlight::parity
