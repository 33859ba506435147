#include <map>

#include "cli/arguments.h"
#include "cli/terminal.h"
#include "rushlight/schema.h"
#include "support/text.h"

namespace rushlight::cli {

ExitStatus ops_command(const Arguments& arguments) {
  std::map<std::pair<std::string, std::string>, Ints> versions;
  for (const Schema* schema : all_schemas()) versions[{schema->domain, schema->op_type}].push_back(schema->since);

  Json operators = Json::array();
  if (arguments.markdown) {
    print_line("| domain | operator | versions | runs as |");
    print_line("|---|---|---|---|");
  }
  for (const Registry::Listing& op : arguments.session.registry->list()) {
    if (op.domain == "rushlight") continue;  // Only the fast plan writes these.
    Ints known = versions[{op.domain, op.op_type}];
    if (known.empty() || op.since < known.front()) known.insert(known.begin(), op.since);
    const std::string domain = op.domain.empty() ? "ai.onnx" : op.domain;
    const char* how = op.by_function_body ? "function body" : "kernel";
    operators.push_back({{"domain", domain}, {"name", op.op_type}, {"versions", known}, {"runs_as", how}});
    if (arguments.markdown) {
      print_line(text("| {} | {} | {} | {} |", domain, op.op_type, join(known), how));
    } else if (!arguments.json) {
      print_line(text("{:<26}{:<34}{}", domain, op.op_type, join(known)));
    }
  }
  if (arguments.json) print_json({{"operators", operators}});
  return kDone;
}

}  // namespace rushlight::cli
