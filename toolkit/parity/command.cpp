// Any runtime as a shell command, spoken to through ONNX's own files.
#include "rushlight/files.h"
#include "rushlight/parity.h"
#include "support/text.h"
#include "toolkit/parity/process.h"

namespace rushlight::parity {

namespace fs = std::filesystem;

Runtime command_runtime(std::string command, std::stop_token stop) {
  return [command = std::move(command), stop = std::move(stop)](const Model& model, const Feeds& feeds) {
    const Workplace place;
    fs::create_directory(place / "inputs");
    fs::create_directory(place / "outputs");
    model.save(place / "model.onnx");
    for (size_t i = 0; const ValueInfo& input : model.graph.inputs) {
      const auto fed = feeds.find(input.name);
      if (fed != feeds.end())
        save_proto_value(place / "inputs" / text("input_{}.pb", i++), {input.name, fed->second}, input.type);
    }
    // The paths reach the command as arguments, so the shell never reads them.
    run_process({"/bin/sh", "-c", command + " \"$@\"", "sh", place / "model.onnx", place / "inputs", place / "outputs"},
                text("`{}`", command), place, stop);
    std::vector<Value> outputs;
    for (const ValueInfo& output : model.graph.outputs) {
      const std::string name = text("output_{}.pb", outputs.size());
      require(fs::exists(place / "outputs" / name), "`{}` did not write {}, for '{}'", command, name, output.name);
      outputs.push_back(load_proto_value(place / "outputs" / name, output.type).value);
    }
    return outputs;
  };
}

}  // namespace rushlight::parity
