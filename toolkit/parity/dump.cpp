#include <algorithm>

#include "rushlight/files.h"
#include "rushlight/parity.h"
#include "rushlight/value_files.h"
#include "support/text.h"
#include "toolkit/parity/numbers.h"

namespace rushlight::parity {

namespace fs = std::filesystem;

Dump::Dump(Feeds values) {
  for (auto& entry : values) readers_[entry.first] = [value = std::move(entry.second)](const Type&) { return value; };
}

Dump Dump::of_outputs(const Model& model, const std::vector<Value>& outputs) {
  const std::vector<ValueInfo>& declared = model.graph.outputs;
  require(outputs.size() <= declared.size(), "the suspect gave {} outputs, but the model has {}", outputs.size(),
          declared.size());
  Feeds values;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto [known, is_new] = values.emplace(declared[i].name, outputs[i]);
    if (!is_new) agreed(declared[i].name, known->second, outputs[i]);
  }
  return values;
}

Dump Dump::load(const fs::path& path, const Model& model) {
  Dump dump({});
  if (extension_of(path) == ".json") {
    for (PolygraphyRunner& runner : load_polygraphy_runners(path)) {
      require(runner.iterations.size() == 1, "'{}' has {} iterations, but there is one set of inputs to judge them by",
              path.string(), runner.iterations.size());
      dump.runners_.emplace_back(std::move(runner.iterations[0])).runner_ = runner.name;
    }
    return dump.runners_.size() == 1 ? dump.runners_[0] : dump;
  }
  // A model may list an output twice.
  const auto add = [&](const std::string& name, const std::function<Value(const Type&)>& reader) {
    auto& known = dump.readers_[name];
    known = !known ? reader : [first = known, reader, name](const Type& like) {
      return agreed(name, first(like), reader(like));
    };
  };
  const std::vector<ValueInfo>& outputs = model.graph.outputs;
  const bool is_folder = fs::is_directory(path);
  std::map<std::string, std::string> by_position;
  for (size_t i = 0; i < outputs.size(); ++i)
    by_position[text("{}_{}", is_folder ? "output" : "arr", i)] = outputs[i].name;
  const auto named = [&](const std::string& name) {
    const bool is_output = std::ranges::contains(outputs, name, &ValueInfo::name);
    return !is_output && by_position.contains(name) ? by_position[name] : name;
  };

  if (!is_folder) {
    const NpzReader reader(path);
    for (size_t i = 0; i < reader.names().size(); ++i)
      add(named(reader.names()[i]), [reader, i](const Type&) { return reader.read(i); });
    return dump;
  }
  for (const auto& entry : fs::directory_iterator(path)) {
    const fs::path& file = entry.path();
    if (extension_of(file) != ".pb") continue;
    const std::string own_name = proto_value_name(file);
    const std::string name = own_name.empty() ? named(file.stem().string()) : own_name;
    const auto output = std::ranges::find(outputs, name, &ValueInfo::name);
    const Type declared = output == outputs.end() ? Type{} : output->type;
    add(name, [file, declared](const Type& like) {
      return load_proto_value(file, declared.kind == Type::Kind::kOptional ? declared : like).value;
    });
  }
  return dump;
}

Names Dump::names() const {
  const auto keys = std::views::keys(readers_);
  return {keys.begin(), keys.end()};
}

}  // namespace rushlight::parity
