// The program, run as a user runs it.
#include <sys/wait.h>

#include <nlohmann/json.hpp>

#include "rushlight/files.h"
#include "rushlight/value_files.h"
#include "tests/support.h"

namespace rushlight::test {
namespace {

struct Outcome {
  int status;
  std::string out;
  std::string err;

  nlohmann::json json() const { return nlohmann::json::parse(out); }
};

struct Shell {
  TemporaryFolder folder;

  Shell() {
    Model model = model_of("g (float[N,2] x) => (float[N,2] y) { t = Neg (x)  y = Relu (t) }");
    model.save(folder / "m.onnx");
    model.graph.inputs[0].name = model.graph.nodes[0].inputs[0] = "a=b:0/c";
    model.save(folder / "odd.onnx");
    fs::create_directory_symlink(source_folder() / "models", folder / "models");
  }

  Outcome operator()(const std::string& arguments, const std::string& before = "") const {
    const std::string command =
        text("cd '{}' && {} '{}' {} >out 2>err", folder.path().string(), before, program_path().string(), arguments);
    const int status = std::system(command.c_str());  // NOLINT(*-mt-unsafe,*command-processor)
    return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(folder / "out"), read_file(folder / "err")};
  }
};

void check_refused(const Outcome& outcome, const std::string& cause) {
  CHECK(outcome.status == 2);
  CHECK(outcome.out.empty());
  CHECK_THAT(outcome.err, ContainsSubstring(cause));
}

TEST_CASE("run prints and saves outputs", "[cli]") {
  const Shell shell;
  CHECK(shell("run m.onnx -i 'x=[[1,-2],[-3,4]]'").out == "y: float[2,2] = [[0, 2], [3, 0]]\n");
  CHECK(shell("run -i 'a=b:0/c=[[-1,1]]' odd.onnx").out == "y: float[1,2] = [[1, 0]]\n");
  CHECK(shell("run m.onnx -i 'x=[[1,-2]]' --output all --save-outputs all.npz").status == 0);
  const Feeds saved = load_npz(shell.folder / "all.npz");
  check_equal({saved.at("t"), saved.at("y")}, {floats("[[-1,2]]"), floats("[[0,2]]")});
  CHECK(shell("run m.onnx --random --input-shapes 'x:[3,2]' --val-range 'x:[-5,-5]' --save-outputs folder").status ==
        0);
  check_equal({load_value(shell.folder / "folder/output_0.pb", {})}, {at::full({3, 2}, 5.0)});
}

TEST_CASE("run takes NumPy's default float64, and never overwrites an input", "[cli]") {
  const Shell shell;
  save_npz(shell.folder / "in.npz", {{"x", of("double", "[[-1.5,2]]")}});
  const Outcome outcome = shell("run m.onnx --load-inputs in.npz");
  CHECK(outcome.out == "y: float[1,2] = [[1.5, 0]]\n");
  CHECK_THAT(outcome.err, ContainsSubstring("converted double to float"));
  check_refused(shell("run m.onnx --load-inputs in.npz --save-outputs ./in.npz"), "will not be overwritten");
}

TEST_CASE("Bad usage and bad input exit with 2", "[cli]") {
  const Shell shell;
  check_refused(shell("run m.onnx"), "input 'x' (float[N,2]) is missing");
  check_refused(shell("run m.onnx -i z=1"), "no input 'z'; it takes 'x'");
  check_refused(shell("run m.onnx -i x=nowhere.npy"), "cannot read 'nowhere.npy'");
  check_refused(shell("run nowhere.onnx"), "cannot read 'nowhere.onnx'");
  check_refused(shell("run m.onnx --plan quick"), "--plan");
  check_refused(shell("run m.onnx --random --device cuda:99"), at::hasCUDA() ? "no device" : "CUDA is not available");
  check_refused(shell("test ."), "there is no case");
  model_of("g (float x) => (bfloat16 y) { y = Cast <to = 16> (x) }").save(shell.folder / "b.onnx");
  check_refused(shell("run b.onnx -i x=1 --save-outputs y.npz"), "give --save-outputs a folder");
}

TEST_CASE("run traces and profiles", "[cli]") {
  const Shell shell;
  CHECK_THAT(shell("run m.onnx -i 'x=[[1,\"nan\"]]' --trace").out,
             ContainsSubstring("Neg 't' (float[1,2]) -> float[1,2] min -1 max -1 nan 1\n"));
  CHECK_THAT(shell("run models/scan.onnx -i 'prices=[1,2]' --trace").out, ContainsSubstring("\n  [1] Add "));
  CHECK_THAT(shell("run m.onnx --random --plan plain --profile p.json").out, ContainsSubstring("Relu"));
  CHECK(nlohmann::json::parse(read_file(shell.folder / "p.json"))["traceEvents"][0]["name"] == "Neg");
}

TEST_CASE("test tells passes, failures and errors apart", "[cli]") {
  const Shell shell;
  for (const auto& [name, expected] :
       std::map<std::string, std::string>{{"a", "[[1,0]]"}, {"b", "[[1.1,0]]"}, {"c", ""}, {"d", "[[1.1,0]]"}}) {
    const fs::path data = shell.folder / "cases" / name / "test_data_set_0";
    fs::create_directories(data);
    fs::copy(shell.folder / "m.onnx", data / "../model.onnx");
    save_proto_value(data / "input_0.pb", {"", floats("[[-1,1]]")});
    if (!expected.empty()) save_proto_value(data / "output_0.pb", {"", floats(expected)});
  }
  write_file(shell.folder / "cases/d/data.json", R"({"rtol": 0.2})");
  const Outcome outcome = shell("test cases --json");
  CHECK(outcome.status == 1);
  const nlohmann::json report = outcome.json();
  CHECK(join(report["cases"], " ", [](const auto& item) {
          return std::string(item["name"]) + ":" + std::string(item["status"]);
        }) == "a:pass b:fail c:error d:pass");
  CHECK(shell("test cases/a cases/d").out == "2 passed, 0 failed\n");
}

TEST_CASE("bench, inspect and help report what they promise", "[cli]") {
  const Shell shell;
  const nlohmann::json timing = shell("bench m.onnx --random --seconds 0.05 --json").json();
  for (const char* key : {"p50_ms", "p90_ms", "first_result_ms", "peak_rss_mb"}) CHECK(timing.at(key) > 0);
  CHECK_THAT(shell("inspect m.onnx --plan fast").out,
             ContainsSubstring("x: float[N,2]") && ContainsSubstring("y = rushlight:Pointwise\n    t = Neg\n"));
  model_of("g (float x) => (y) { y = local.Odd (x) }").save(shell.folder / "u.onnx");
  CHECK(shell("inspect u.onnx --json").json()["unsupported"][0] == "Odd (domain local, opset 1)");
  for (const std::string command : {"run", "test", "bench", "compare", "wrap", "inspect", "ops"})
    CHECK_THAT(shell(command + " --help").out, ContainsSubstring("rushlight " + command + " "));
}

TEST_CASE("compare gives a verdict, a page and a reproducer", "[cli]") {
  const Shell shell;
  const std::string compare = "compare m.onnx -i 'x=[[1,-2]]' ";
  save_npz(shell.folder / "d.npz", {{"t", floats("[[-1,2]]")}, {"y", floats("[[0,2.1]]")}});
  const Outcome outcome = shell(compare + "--load-outputs d.npz --json --report r.html --reproducer case");
  CHECK(outcome.status == 1);
  CHECK(outcome.json()["verdict"] == "mismatch");
  CHECK(outcome.json()["culprits"][0]["op"] == "Relu");
  CHECK_THAT(read_file(shell.folder / "r.html"), ContainsSubstring("wrong result"));
  CHECK(shell("test case").out == "1 passed, 0 failed\n");
  CHECK(shell(compare + "--load-outputs d.npz --atol y:0.12").out.starts_with("match: 2 values checked"));
  // The root mean square of y is 1.41, so this bound would let an error of 14% pass.
  CHECK(shell(compare + "--load-outputs d.npz --atol y:0.2").status == 3);
  CHECK(shell(compare + "--against '--precision f16'").status == 0);
  CHECK(shell(compare + "--against-model m.onnx").status == 0);
  check_refused(shell(compare), "--load-outputs");
  check_refused(shell(compare + "--load-outputs d.npz --report d.npz"), "will not be overwritten");
}

TEST_CASE("A library adds operators", "[cli]") {
  const Shell shell;
  model_of("g (float x) => (y) { y = example.SoftClip <limit = 2.0> (x) }").save(shell.folder / "c.onnx");
  fs::create_symlink(example_operators(), shell.folder / "ops.so");
  CHECK(shell("run c.onnx -i x=100 --op-library ops.so").out == "y: float[] = 2\n");
  check_refused(shell("run c.onnx -i x=100 --op-library m.onnx"), "cannot load the operator library");
}

TEST_CASE("A timeout and Ctrl-C end an endless loop", "[cli]") {
  const Shell shell;
  model_of(
      R"(g (float x) => (y) { y = Loop ("", "", x) <body = b (int64 i, bool c, float v) => (c, w) { w = Neg (v) }> })")
      .save(shell.folder / "l.onnx");
  check_refused(shell("run l.onnx -i x=1 --timeout 0.1"), "timed out after 0.1 s");
  check_refused(shell("run l.onnx -i x=1 --plan plain", "timeout --preserve-status --signal INT 4"), "interrupted");
}

TEST_CASE("A model comes through a pipe, and a full disk is reported", "[cli]") {
  const Shell shell;
  CHECK(shell("run /dev/stdin -i 'x=[[1,-2]]'", "cat m.onnx |").out == "y: float[1,2] = [[0, 2]]\n");
  check_refused(shell("run m.onnx --random --profile /dev/full"), "No space left");
  write_file(shell.folder / "y.npz", "old");
  check_refused(shell("run m.onnx --random --input-shapes 'x:[9999,2]' --save-outputs y.npz", "ulimit -f 8;"),
                "cannot write 'y.npz'");
  CHECK(read_file(shell.folder / "y.npz") == "old");
}

TEST_CASE("The table in docs/operators.md is the registry's", "[cli]") {
  const Outcome table = Shell()("ops --markdown");
  CHECK_THAT(table.out, ContainsSubstring("| ai.onnx | Conv | 1, 11, 22 | kernel |"));
  INFO("`make docs` writes it again");
  CHECK(read_file(source_folder() / "docs/operators.md").ends_with(table.out));
}

TEST_CASE("The example models give their answers", "[cli]") {
  const Shell shell;
  CHECK_THAT(shell("run models/iris.onnx -i 'flowers=[[5.1,3.5,1.4,0.2],[6.3,3.3,6.0,2.5]]'").out,
             ContainsSubstring(R"(["setosa", "virginica"])"));
  CHECK_THAT(shell("run models/if.onnx -i 'x=[3,4]'").out, ContainsSubstring("[0.6, 0.8]"));
  CHECK_THAT(shell("run models/loop.onnx -i start=6").out, ContainsSubstring("[3, 10, 5, 16, 8, 4, 2, 1]"));
  CHECK_THAT(shell("run models/scan.onnx -i 'prices=[4,8,0]'").out, ContainsSubstring("[4, 6, 3]"));
}

}  // namespace
}  // namespace rushlight::test
