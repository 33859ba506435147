#include "cli/arguments.h"
#include "cli/terminal.h"
#include "rushlight/steps.h"
#include "support/text.h"

namespace rushlight::cli {

ExitStatus wrap_command(const Arguments& arguments) {
  namespace fs = std::filesystem;
  const WrapArguments& given = arguments.wrap;
  Model wrapped;
  {
    const Progress progress("wrapping");
    const Model model = Model::load(arguments.model);
    Paths read = model.files;
    read.push_back(given.labels);
    if (fs::is_directory(given.vocabulary)) read.insert(read.end(), fs::directory_iterator(given.vocabulary), {});
    refuse_to_overwrite(read, {given.destination, fs::path(given.destination) += ".data"});
    wrapped = trace::wrap(model, {.pre = given.pre,
                                  .vocabulary = given.vocabulary,
                                  .top_k = given.post.empty() ? 0 : given.k,
                                  .labels = given.labels.empty() ? Names{} : trace::load_labels(given.labels),
                                  .registry = arguments.session.registry});
    wrapped.save(given.destination);
  }
  Json report;
  for (const auto& [key, values] :
       {std::pair("inputs", wrapped.graph.inputs), std::pair("outputs", wrapped.graph.outputs)}) {
    for (const ValueInfo& value : values) {
      report[key].push_back({{"name", value.name}, {"type", describe(value.type)}});
      if (!arguments.json)
        print_line(text("{:<8}{}: {}", &value == values.data() ? key : "", value.name, describe(value.type)));
    }
  }
  if (arguments.json) print_json(report);
  return kDone;
}

}  // namespace rushlight::cli
