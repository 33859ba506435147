#include <ATen/Parallel.h>

#include <algorithm>
#include <charconv>
#include <iostream>

#include "cli/arguments.h"
#include "cli/terminal.h"
#include "rushlight/files.h"
#include "rushlight/parity.h"
#include "support/text.h"

namespace rushlight::cli {
namespace {

// "1e-3" or "name:1e-3". Names may hold ':' themselves.
std::map<std::string, double> parse_bounds(const Names& arguments) {
  std::map<std::string, double> bounds;
  for (const std::string& argument : arguments) {
    const size_t start = argument.rfind(':') + 1;
    const char* end = argument.data() + argument.size();
    const auto parsed =
        std::from_chars(argument.data() + start, end, bounds[argument.substr(0, start > 0 ? start - 1 : 0)]);
    require(parsed.ec == std::errc{} && parsed.ptr == end, "'{}' should be a number, or NAME:NUMBER", argument);
  }
  return bounds;
}

parity::Suspect suspect_of(const Arguments& arguments, const Model& model, Paths& read) {
  const CompareArguments& given = arguments.compare;
  if (!given.dump.empty()) return parity::Dump::load(read.emplace_back(given.dump), model);
  if (!given.command.empty()) return parity::command_runtime(given.command, arguments.stop);
  if (!given.runtime.name.empty()) return given.runtime.runtime(arguments.stop);
  parity::Variant variant{arguments.session};
  if (!given.other_model.empty()) {
    variant.model = Model::load(given.other_model);
    std::ranges::copy(variant.model->files, std::back_inserter(read));
  }
  return variant;
}

std::string describe_suspect(const Arguments& arguments) {
  const CompareArguments& given = arguments.compare;
  if (!given.dump.empty()) return text("the values in '{}'", given.dump.string());
  if (!given.command.empty()) return text("the command `{}`", given.command);
  if (!given.runtime.name.empty()) return given.runtime.describe(arguments.stop);
  return text("rushlight {}{}{}", RUSHLIGHT_VERSION, given.variant.empty() ? "" : " with " + given.variant,
              given.other_model.empty() ? "" : text(" on '{}'", given.other_model.string()));
}

// So that the command in a report can be pasted into a shell.
std::string shell_quoted(const std::string& word) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) || std::string_view("%+,-./:=@_").contains(static_cast<char>(letter));
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return word;
  return "'" + join(word, "", [](char letter) { return letter == '\'' ? R"('\'')" : std::string(1, letter); }) + "'";
}

parity::Report investigate(const Arguments& arguments) {
  const CompareArguments& given = arguments.compare;
  const Progress progress("comparing");
  const Model model = Model::load(arguments.model);
  const Session session(model, {.plan = PlanKind::kPlain, .registry = arguments.session.registry});
  Paths read = input_files(arguments.inputs, session);
  std::ranges::copy(model.files, std::back_inserter(read));
  const parity::Suspect suspect = suspect_of(arguments, model, read);
  refuse_to_overwrite(read, {given.report});
  require(given.reproducer.empty() || !std::filesystem::exists(given.reproducer / "model.onnx"),
          "'{}' already holds a case, which will not be overwritten", given.reproducer.string());
  parity::Subject subject{arguments.model.string(), describe_suspect(arguments),
                          "rushlight " + join(arguments.words, " ", shell_quoted)};
  const parity::Options options{parse_bounds(given.atol), parse_bounds(given.rtol), arguments.session.registry,
                                arguments.stop, given.allow};
  parity::Report report = parity::compare(model, gather_inputs(arguments.inputs, session), suspect, options);
  report.subject = std::move(subject);
  if (given.reproducer.empty() || report.culprits.empty()) return report;
  try {
    report.reproducer = parity::write_reproducer(report.culprits[0], given.reproducer, suspect, options);
  } catch (const std::exception&) {
    std::cout << (arguments.json ? report.to_json() : report.explain()) << '\n';  // The verdict may have taken long.
    throw;
  }
  return report;
}

}  // namespace

ExitStatus compare_command(const Arguments& arguments) {
  const CompareArguments& given = arguments.compare;
  if (arguments.session.threads > 0) at::set_num_threads(arguments.session.threads);
  const parity::Report report = investigate(arguments);
  std::cout << (arguments.json ? report.to_json() : report.explain()) << '\n';
  if (!given.report.empty()) write_file(given.report, report.to_html());
  if (!given.reproducer.empty() && report.culprits.empty())
    log_note("there is no culprit, so no reproducer was written");
  if (report.verdict() == parity::Verdict::kInconclusive) return kInconclusive;
  return report.matches() ? kDone : kDiffers;
}

}  // namespace rushlight::cli
