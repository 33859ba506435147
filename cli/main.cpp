// How the command line is spelled.
#include <CLI/CLI.hpp>

#include <iostream>
#include <map>

#include "cli/arguments.h"
#include "cli/terminal.h"

namespace rushlight::cli {
namespace {

using Command = ExitStatus (*)(const Arguments&);

constexpr int kMostThreads = 1024;

template <class Enum>
CLI::Option* add_choice(CLI::App& command, const std::string& flag, Enum& value,
                        const std::vector<std::pair<std::string, Enum>>& choices, const std::string& help) {
  Names names;
  for (const auto& choice : choices) names.push_back(choice.first);
  const auto assign = [&value, table = std::map(choices.begin(), choices.end())](const std::string& name) {
    value = table.at(name);
  };
  return command.add_option_function<std::string>(flag, assign, help)->check(CLI::IsMember(names))->type_name("");
}

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "rushlight " RUSHLIGHT_VERSION);
    app_.require_subcommand(1);
    app_.footer("Example:\n  rushlight run model.onnx -i x=input.npy");
    app_.get_formatter()->enable_footer_formatting(false);

    CLI::App& run = add("run", run_command, "Run a model and show its outputs",
                        "run model.onnx -i x=[[1,2],[3,4]] --save-outputs out.npz");
    add_model_and_inputs(run);
    run.add_option("--output", arguments_.session.outputs,
                   "Return this value instead of the model's outputs; 'all' takes every one")
        ->type_name("NAME")
        ->allow_extra_args(false);
    run.add_option("--save-outputs", arguments_.saved_outputs, "Write a .npz file, or output_K.pb into a folder")
        ->type_name("PATH");
    run.add_flag("--trace", arguments_.trace, "Print a line for each node; the plan is plain unless --plan is given");
    run.add_option("--profile", arguments_.profile,
                   "Write a Chrome trace of a warm run, and print the costliest operators")
        ->type_name("FILE");

    CLI::App& test =
        add("test", test_command, "Run the ONNX test cases at or below each folder", "test cases/ --plan plain");
    test.add_option("DIR", arguments_.folders, "A case holds model.onnx and test_data_set_N")
        ->required()
        ->type_name("");

    CLI::App& bench = add("bench", bench_command, "Time a model",
                          "bench model.onnx --random --input-shapes x:[1,3,224,224] --threads 2");
    add_model_and_inputs(bench);
    bench.add_option("--seconds", arguments_.seconds, "How long to keep running")
        ->check(CLI::PositiveNumber)
        ->capture_default_str();

    CLI::App& inspect = add("inspect", inspect_command, "Describe a model; with --plan, also the steps that would run",
                            "inspect model.onnx --plan fast");
    add_model(inspect);

    CLI::App& ops = add("ops", ops_command, "List the supported operators", "ops --json");
    ops.add_flag("--markdown", arguments_.markdown, "Print a Markdown table")->excludes("--json");
  }

  int run(int count, char** words) {
    try {
      app_.parse(count, words);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? kDone : kFailed;
    }
    start_logging(verbose_);
    const CLI::App* chosen = app_.get_subcommands().front();
    arguments_.shows_plan = chosen->count("--plan") > 0;
    if (arguments_.trace && !arguments_.shows_plan) arguments_.session.plan = PlanKind::kPlain;
    arguments_.session.device = at::Device(device_);
    const ExitStatus status = commands_.at(chosen)(arguments_);
    require(std::cout.flush().good(), "cannot write to standard output");
    return status;
  }

 private:
  CLI::App& add(const std::string& name, Command function, const std::string& summary, const std::string& example) {
    CLI::App& command = *app_.add_subcommand(name, summary)->footer("Example:\n  rushlight " + example);
    commands_[&command] = function;
    SessionOptions& session = arguments_.session;
    const auto is_device = [](const std::string& device) {
      const bool is_numbered = device.starts_with("cuda:") && device.size() > 5 &&
                               device.find_first_not_of("0123456789", 5) == std::string::npos;
      return device == "cpu" || device == "cuda" || is_numbered ? "" : "must be cpu, cuda or cuda:N";
    };
    for (CLI::Option* option : {
             command.add_option("--device", device_, "Where to run")->type_name("cpu|cuda[:N]")->check(is_device),
             command.add_option("--threads", session.threads, "The default is one for each core")
                 ->check(CLI::Range(1, kMostThreads)),
             add_choice(command, "--plan", session.plan, {{"fast", PlanKind::kFast}, {"plain", PlanKind::kPlain}},
                        "fast (the default) folds and fuses; plain runs each node as written"),
             add_choice(command, "--precision", session.precision,
                        {{"model", Precision::kModel}, {"f64", Precision::kFloat64}, {"bf16", Precision::kBFloat16}},
                        "f64 computes in double; bf16 lowers products with weights"),
             command.add_flag("--json", arguments_.json, "Print one JSON object"),
             command.add_flag("-v,--verbose", verbose_, "Log more"),
         }) {
      option->group("COMMON");
    }
    return command;
  }

  void add_model(CLI::App& command) {
    command.add_option("MODEL", arguments_.model, "An .onnx file")->required()->type_name("");
  }

  void add_model_and_inputs(CLI::App& command) {
    add_model(command);
    InputArguments& inputs = arguments_.inputs;
    CLI::Option* random = command.add_flag("--random", inputs.random, "Draw the inputs that are not given");
    // CLI11 would read a value in brackets as a list of values, so these are taken as they stand.
    const auto add_list = [&](const std::string& flag, Names& values, const std::string& type,
                              const std::string& help) {
      return command.add_option(flag, values, help)
          ->type_name(type)
          ->expected(1, kMostThreads)
          ->allow_extra_args(false);
    };
    for (CLI::Option* option : {
             add_list("-i,--input", inputs.assignments, "NAME=VALUE",
                      "A .npy, .pb, .json, text or image file, or a literal such as [[1,2],[3,4]]"),
             command.add_option("--load-inputs", inputs.bundle, "A .npz file, or a test_data_set folder")
                 ->type_name("PATH"),
             random,
             add_list("--input-shapes", inputs.shapes, "NAME:[N,...]",
                      "Shapes of random inputs; a free dimension is otherwise 1")
                 ->needs(random),
             add_list("--val-range", inputs.ranges, "[NAME:][LOW,HIGH]",
                      "Ranges of random inputs; the default is [0,1]")
                 ->needs(random),
             command.add_option("--seed", inputs.seed, "Of the random inputs")->needs(random),
         }) {
      option->group("INPUTS");
    }
  }

  CLI::App app_{"Runs, tests, times and inspects ONNX models.", "rushlight"};
  std::map<const CLI::App*, Command> commands_;
  Arguments arguments_;
  std::string device_ = "cpu";
  bool verbose_ = false;
};

}  // namespace
}  // namespace rushlight::cli

int main(int count, char** words) {
  using namespace rushlight;
  try {
    return cli::CommandLine().run(count, words);
  } catch (const std::exception& error) {
    cli::log_error(cause_of(error));
    return cli::kFailed;
  }
}
