// How the command line is spelled.
#include <CLI/CLI.hpp>

#include <iostream>
#include <map>

#include "cli/arguments.h"
#include "cli/terminal.h"
#include "cli/watchdog.h"
#include "rushlight/memory.h"
#include "support/text.h"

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

// CLI11 would read a value in brackets as a list of values, so these are taken as they stand.
CLI::Option* add_list(CLI::App& command, const std::string& flag, Names& values, const std::string& type,
                      const std::string& help) {
  constexpr int kMostItems = 1 << 20;
  return command.add_option(flag, values, help)->type_name(type)->expected(1, kMostItems)->allow_extra_args(false);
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

    add_compare();
    add_wrap();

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
    arguments_.words.assign(words + 1, words + count);
    start_logging(verbose_);
    const CLI::App* chosen = app_.get_subcommands().front();
    arguments_.shows_plan = chosen->count("--plan") > 0;
    if (arguments_.trace && !arguments_.shows_plan) arguments_.session.plan = PlanKind::kPlain;
    if (chosen->get_name() == "compare") parse_suspect_options();
    arguments_.session.device = at::Device(device_);
    const ExitStatus status = run_watched(commands_.at(chosen));
    require(std::cout.flush().good(), "cannot write to standard output");
    return status;
  }

 private:
  ExitStatus run_watched(Command command) {
    const Watchdog watchdog(timeout_);
    arguments_.stop = watchdog.token();
    limit_libtorch_allocations();
    if (!libraries_.empty()) arguments_.session.registry = &registry_.emplace(standard_registry());
    for (const auto& library : libraries_) registry_->load_library(library);
    try {
      return command(arguments_);
    } catch (const std::exception& error) {
      require(watchdog.reason().empty(), "{}: {}", watchdog.reason(), cause_of(error));
      throw;
    }
  }

  CLI::App& add(const std::string& name, Command function, const std::string& summary, const std::string& example) {
    CLI::App& command = *app_.add_subcommand(name, summary)->footer("Example:\n  rushlight " + example);
    commands_[&command] = function;
    add_session_options(command);
    for (CLI::Option* option : {
             command.add_option("--op-library", libraries_, "A shared library of operators")
                 ->type_name("FILE")
                 ->allow_extra_args(false),
             command.add_option("--timeout", timeout_, "Give up after so many seconds")->check(CLI::PositiveNumber),
             command.add_flag("--json", arguments_.json, "Print one JSON object"),
             command.add_flag("-v,--verbose", verbose_, "Log more"),
         }) {
      option->group("COMMON");
    }
    return command;
  }

  void add_session_options(CLI::App& command) {
    SessionOptions& session = arguments_.session;
    const auto is_device = [](const std::string& device) {
      const bool is_numbered = device.starts_with("cuda:") && device.size() > 5 && device.size() < 8 &&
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
                        {{"model", Precision::kModel},
                         {"f64", Precision::kFloat64},
                         {"f16", Precision::kFloat16},
                         {"bf16", Precision::kBFloat16},
                         {"tf32", Precision::kTF32}},
                        "f64 computes in double; f16 rounds each node; bf16 (CPU) and tf32 (CUDA) lower products"),
             add_list(command, "--keep-float32", session.keep_float32, "NODE",
                      "A node that --precision f16 leaves as it is"),
         }) {
      option->group("COMMON");
    }
  }

  void add_compare() {
    CLI::App& command = add("compare", compare_command, "Judge another runtime's results, and name the node at fault",
                            "compare model.onnx -i x=x.npy --load-outputs theirs.npz");
    add_model_and_inputs(command);
    CompareArguments& compare = arguments_.compare;
    CLI::App& suspect = *command.add_option_group("SUSPECT")->require_option();
    CLI::Option* options =
        suspect.add_option("--against", compare.variant, "rushlight under these options")->type_name("OPTIONS");
    CLI::Option* model =
        suspect.add_option("--against-model", compare.other_model, "Another version of the model")->type_name("FILE");
    CLI::Option* dump =
        suspect.add_option("--load-outputs", compare.dump, "Its values: .npz, a folder of .pb, or Polygraphy's JSON")
            ->type_name("DUMP")
            ->excludes(options, model);
    CLI::Option* shell = suspect
                             .add_option("--against-command", compare.command,
                                         "A command that is given MODEL INPUT_FOLDER OUTPUT_FOLDER")
                             ->type_name("CMD")
                             ->excludes(options, model, dump);
    CLI::Option* runtime =
        suspect.add_option("--against-runtime", compare.runtime.name, "A runtime whose Python package is installed")
            ->check(CLI::IsMember({"onnxruntime", "openvino", "opencv", "tract"}))
            ->excludes(options, model, dump, shell);
    add_list(command, "--runtime-option", compare.runtime.options, "KEY=VALUE", "An option of that runtime")
        ->needs(runtime);
    command.add_option("--python", compare.runtime.python, "The interpreter that has that runtime")
        ->type_name("PROGRAM")
        ->capture_default_str()
        ->needs(runtime);
    add_choice(command, "--allow", compare.allow,
               {{"bf16", Precision::kBFloat16}, {"f16", Precision::kFloat16}, {"tf32", Precision::kTF32}},
               "Ask only that the suspect be as good as this precision can be");
    add_list(command, "--atol", compare.atol, "[NAME:]X", "A fixed absolute bound, in place of the derived ones");
    add_list(command, "--rtol", compare.rtol, "[NAME:]X", "A fixed relative bound");
    command.add_option("--report", compare.report, "Write a page with the error along the graph")
        ->type_name("FILE.html");
    command
        .add_option("--reproducer", compare.reproducer,
                    "Write the first culprit as an ONNX test case, and try the suspect on it")
        ->type_name("DIR");
  }

  void add_wrap() {
    using Pre = trace::WrapOptions::Pre;
    CLI::App& command = add("wrap", wrap_command, "Put a model between its pre- and post-processing",
                            "wrap resnet.onnx --pre imagenet --post topk --labels labels.txt -o whole.onnx");
    add_model(command);
    WrapArguments& wrap = arguments_.wrap;
    CLI::Option* pre = add_choice(command, "--pre", wrap.pre,
                                  {{"imagenet", Pre::kImageNet}, {"gpt2", Pre::kGpt2}, {"bert", Pre::kBert}},
                                  "Take an image file, or text");
    CLI::Option* post = command.add_option("--post", wrap.post, "Give the likeliest classes")
                            ->check(CLI::IsMember({"topk"}))
                            ->type_name("");
    command.add_option("--vocab", wrap.vocabulary, "The tokenizer's Hugging Face files")->type_name("DIR")->needs(pre);
    command.add_option("--labels", wrap.labels, "A label on each line, a JSON list, or config.json")
        ->type_name("FILE")
        ->needs(post);
    command.add_option("-k", wrap.k, "How many classes")
        ->check(CLI::PositiveNumber)
        ->capture_default_str()
        ->needs(post);
    command.add_option("-o,--output", wrap.destination, "The model to write")->type_name("OUT")->required();
  }

  // The options of `compare` itself go to the suspect too. Only the plain plan shows every value of another model.
  void parse_suspect_options() {
    CLI::App options;
    options.set_help_flag();
    add_session_options(options);
    in_context([] { return "--against"; }, [&] { options.parse(arguments_.compare.variant); });
    if (!arguments_.compare.other_model.empty() && !arguments_.shows_plan && options.count("--plan") == 0)
      arguments_.session.plan = PlanKind::kPlain;
  }

  void add_model(CLI::App& command) {
    command.add_option("MODEL", arguments_.model, "An .onnx file")->required()->type_name("");
  }

  void add_model_and_inputs(CLI::App& command) {
    add_model(command);
    InputArguments& inputs = arguments_.inputs;
    CLI::Option* random = command.add_flag("--random", inputs.random, "Draw the inputs that are not given");
    for (CLI::Option* option : {
             add_list(command, "-i,--input", inputs.assignments, "NAME=VALUE",
                      "A .npy, .pb, .json, text or image file, or a literal such as [[1,2],[3,4]]"),
             command
                 .add_option("--load-inputs", inputs.bundle,
                             "A .npz file, a test_data_set folder, or Polygraphy's JSON")
                 ->type_name("PATH"),
             random,
             add_list(command, "--input-shapes", inputs.shapes, "NAME:[N,...]",
                      "Shapes of random inputs; a free dimension is otherwise 1")
                 ->needs(random),
             add_list(command, "--val-range", inputs.ranges, "[NAME:][LOW,HIGH]",
                      "Ranges of random inputs; the default is [0,1]")
                 ->needs(random),
             command.add_option("--seed", inputs.seed, "Of the random inputs")->needs(random),
         }) {
      option->group("INPUTS");
    }
  }

  CLI::App app_{"Runs, tests, times, compares and inspects ONNX models.", "rushlight"};
  std::map<const CLI::App*, Command> commands_;
  Arguments arguments_;
  std::string device_ = "cpu";
  Paths libraries_;
  std::optional<Registry> registry_;
  std::optional<double> timeout_;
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
