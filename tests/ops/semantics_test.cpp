// Where the obvious libtorch call, or another runtime, differs from the standard. Expected values are worked out
// from the operators' specifications.
#include "tests/support.h"

namespace rushlight::test {
namespace {

TEST_CASE("Integer division is exact, truncates and never traps", "[ops]") {
  check_node("Div", 14, {ints("[-7,9007199254740995,-9223372036854775808]"), ints("[2,1,-1]")},
             {ints("[-3,9007199254740995,-9223372036854775808]")});
  check_node("Mod", 13, {ints("[-7,7,-9223372036854775808]"), ints("[3,-3,-1]")}, {ints("[2,-2,0]")});
  check_node("Mod <fmod = 1>", 13, {ints("[-7,7]"), ints("[3,-3]")}, {ints("[-1,1]")});
  const Values by_zero{ints("1"), ints("0")};
  CHECK_THROWS_WITH(run(Session(node_model("Div", 14, by_zero)), by_zero),
                    ContainsSubstring("integer division by zero"));
}

TEST_CASE("Unsigned types keep their order and their range", "[ops]") {
  const Value large = of("uint64", "[18446744073709551615,1]");
  check_node("ArgMax <keepdims = 0>", 13, {large}, {ints("0")});
  check_node("ReduceMean <keepdims = 0>", 18, {large}, {of("uint64", "9223372036854775808")});
  check_node("TopK <largest = 0>", 11, {of("uint32", "[4000000000,7]"), ints("[1]")},
             {of("uint32", "[7]"), ints("[1]")});
  check_node("BitShift <direction = \"LEFT\">", 11, {of("uint8", "[129,1]"), of("uint8", "[1,200]")},
             {of("uint8", "[2,0]")});
}

TEST_CASE("Casts round once, to even, and saturate as asked", "[ops]") {
  // Just above the midpoint of 1 and the next float16, by less than a float can tell.
  check_node("Cast <to = 10>", 21, {of("double", "1.0004882812500002")}, {of("float16", "1.0009765625")});
  check_node("Cast <to = 17>", 21, {floats(R"([17,19,465,"-inf"])")}, {of("float8e4m3fn", "[16,20,448,-448]")});
  check_node("Cast <to = 17, saturate = 0>", 21, {floats("[464,465]")},
             {convert(floats(R"([448,"nan"])").tensor(), at::kFloat8_e4m3fn)});
  check_node("Cast <to = 22>", 21, {ints("[7,8,-9]")}, {of("int4", "[7,-8,7]")});
  check_node("Cast <to = 7>", 21, {of("string", R"(["9007199254740993", "100.5"])")}, {ints("[9007199254740993,100]")});
  check_node("Cast <to = 8>", 21, {floats(R"([0.5,"-inf",1e6])")}, {of("string", R"(["0.5", "-INF", "1000000"])")});
}

TEST_CASE("align_corners uses the whole length of the output", "[ops]") {
  const Value rows = floats("[[1,2,3,4],[5,6,7,8]]");
  check_node(R"(Resize <mode = "linear", coordinate_transformation_mode = "align_corners">)", 19,
             {rows, {}, floats("[0.6,0.6]")}, {floats("[[1,4]]")});
  const Value square = at::arange(1, 17, at::kFloat).view({4, 4});
  check_node(R"(Resize <mode = "cubic", coordinate_transformation_mode = "align_corners">)", 19,
             {square, {}, floats("[0.8,0.8]")}, {floats("[[1,2.5,4],[7,8.5,10],[13,14.5,16]]")});
}

TEST_CASE("The inverse transform of a ramp has exact zeros", "[ops]") {
  const Session session(node_model("DFT <inverse = 1>", 20, {at::zeros({1, 4, 2})}));
  check_equal(run(session, {floats("[[[0,0],[10,0],[20,0],[30,0]]]")}), {floats("[[[15,0],[-5,-5],[-5,0],[-5,5]]]")},
              {0, 1e-12});
}

TEST_CASE("A reduction over no axis still applies its other steps", "[ops]") {
  check_node("ReduceL2 <noop_with_empty_axes = 1>", 18, {floats("[-3,4]")}, {floats("[3,4]")});
  check_node("ReduceSumSquare <noop_with_empty_axes = 1>", 18, {floats("[-3,4]")}, {floats("[9,16]")});
}

TEST_CASE("Where onnx.reference departs from the specification, the specification holds", "[ops]") {
  check_node("ReduceSumSquare <keepdims = 0>", 18, {of("uint32", "[3,4]")}, {of("uint32", "25")});
  check_node("Hardmax <axis = 0>", 11, {floats("[[1,5],[2,3]]")}, {floats("[[0,1],[0,0]]")});
  check_node("Unique <sorted = 0, axis = 1>", 11, {ints("[[7,3,7],[1,1,1]]")}, {ints("[[7,3],[1,1]]"), ints("[0,1]")});
  check_node("LpPool <kernel_shape = [2], strides = [2], ceil_mode = 1>", 22, {floats("[[[3,4,2]]]")},
             {floats("[[[5,2]]]")});
  check_node(R"(StringNormalizer <stopwords = ["monday"]>)", 10, {of("string", R"(["Monday", "x"])")},
             {of("string", R"(["x"])")});
  // Half a pixel outside, the taps at -2, -1 and 0 read the border, and the one at 1 has the weight -3/32.
  check_node(R"(GridSample <mode = "cubic", padding_mode = "border", align_corners = 1>)", 20,
             {floats("[[[0,32,0]]]"), floats("[[[-1.5]]]")}, {floats("[[[-3]]]")});
}

TEST_CASE("A target that no tree votes for still gets its base value", "[ops]") {
  check_node(
      R"(ai.onnx.ml.TreeEnsembleRegressor <nodes_treeids = [0], nodes_nodeids = [0], nodes_featureids = [0], nodes_values = [0.0],
    nodes_modes = ["LEAF"], nodes_truenodeids = [0], nodes_falsenodeids = [0], target_treeids = [0], target_nodeids = [0], target_ids = [0],
    target_weights = [1.0], n_targets = 2, aggregate_function = "MAX", base_values = [10.0, 20.0]>)",
      3, {floats("[[0]]")}, {floats("[[11,20]]")});
}

TEST_CASE("Retired operators run", "[ops]") {
  const Value image = floats("[[[[1,2],[3,4]]]]");
  check_node("Affine <alpha = 2.0, beta = 1.0>", 7, {image}, {floats("[[[[3,5],[7,9]]]]")});
  check_node("ImageScaler <scale = 2.0, bias = [10.0]>", 7, {image}, {floats("[[[[12,14],[16,18]]]]")});
  check_node("Crop <border = [1, 0, 0, 1]>", 7, {image}, {floats("[[[[2]]]]")});
  check_node("Upsample <height_scale = 1.0, width_scale = 2.0>", 1, {image}, {floats("[[[[1,1,2,2],[3,3,4,4]]]]")});
  check_node("Scatter <axis = 1>", 9, {floats("[[1,2]]"), ints("[[1]]"), floats("[[9]]")}, {floats("[[1,9]]")});
  check_node("Add <broadcast = 1, axis = 0>", 6, {floats("[[1,2],[3,4]]"), floats("[10,20]")},
             {floats("[[11,12],[23,24]]")});
}

TEST_CASE("Convolutions take more than three spatial axes", "[ops]") {
  const Tensor x = at::arange(1, 4, at::kFloat).view({1, 1, 3, 1, 1, 1});
  const Tensor w = floats("[1,10]").tensor().view({1, 1, 2, 1, 1, 1});
  check_node("Conv", 22, {x, w}, {floats("[21,32]").tensor().view({1, 1, 2, 1, 1, 1})});
  check_node("ConvTranspose", 22, {x, w}, {floats("[1,12,23,30]").tensor().view({1, 1, 4, 1, 1, 1})});
}

TEST_CASE("Strings move like numbers", "[ops]") {
  const Value words = of("string", R"(["b", "a", "b"])");
  check_node("Pad", 21, {words, ints("[1,-1]")}, {of("string", R"(["", "b", "a"])")});
  check_node("Unique", 11, {words}, {of("string", R"(["a", "b"])"), ints("[1,0]"), ints("[1,0,1]"), ints("[1,2]")});
}

TEST_CASE("An image in a format that the standard does not list decodes to nothing", "[ops]") {
  if (!decodes_images()) SKIP("this build has no decoder");
  const auto bytes = [](std::string content) {
    return at::from_blob(content.data(), {std::ssize(content)}, at::kByte).clone();
  };
  check_node("ImageDecoder", 20, {bytes("P5 2 1 255\n\x07\x09")}, {of("uint8", "[[[7,7,7],[9,9,9]]]")});
  for (const char* content :
       {R"(<svg xmlns="http://www.w3.org/2000/svg" width="1" height="1"/>)", "\x89PNG damaged", "BM damaged"}) {
    check_node("ImageDecoder", 20, {bytes(content)}, {at::empty({0, 0, 3}, at::kByte)});
  }
}

TEST_CASE("Trees send a missing value where each node says", "[ops]") {
  const auto tree = [](const std::string& mode, int missing_is_true) {
    return text(
        R"(ai.onnx.ml.TreeEnsembleRegressor <nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0],
      nodes_values = [1.0, 0.0, 0.0], nodes_modes = ["BRANCH_{}", "LEAF", "LEAF"], nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0],
      nodes_missing_value_tracks_true = [{}, 0, 0], target_treeids = [0], target_nodeids = [1], target_ids = [0], target_weights = [1.0]>)",
        mode, missing_is_true);
  };
  const Value x = floats(R"([[0],[1],[2],["nan"]])");
  for (const auto& [mode, taken] : std::map<std::string, std::string>{{"LEQ", "[1],[1],[0]"},
                                                                      {"LT", "[1],[0],[0]"},
                                                                      {"GTE", "[0],[1],[1]"},
                                                                      {"GT", "[0],[0],[1]"},
                                                                      {"EQ", "[0],[1],[0]"}}) {
    for (const int missing : {0, 1})
      check_node(tree(mode, missing), 3, {x}, {floats(text("[{},[{}]]", taken, missing))});
  }
}

TEST_CASE("A concatenation skips an empty input, whatever its sizes", "[ops]") {
  const Tensor image = at::randn({1, 2, 3, 3});
  check_node("Concat <axis = 0>", 13, {at::zeros({0, 0}), floats("[[1,2]]")}, {floats("[[1,2]]")});
  check_node("Concat <axis = 3>", 13, {at::zeros({0, 2}), image}, {image});
  check_model(
      model_of("g (float[A,B,C,D] a, float[1,2,3,3] b) => (y) { c = Concat <axis = 1> (a, b)  y = Conv (c, w) }", 21,
               {{"w", at::eye(2).view({2, 2, 1, 1})}}),
      {at::zeros({0, 0, 0, 0}), image}, {image});
}

TEST_CASE("A pool's window may be larger than its input", "[ops]") {
  const Value row = floats("[[[[1,3,5,9]]]]");
  check_node("MaxPool <kernel_shape = [2, 2], strides = [2, 2]>", 12, {row}, {floats("[[[[3,9]]]]")});
  check_node("AveragePool <kernel_shape = [2, 2], strides = [2, 2], count_include_pad = 1>", 19, {row},
             {floats("[[[[2,7]]]]")});
  // Padded out to these windows, the input would take terabytes.
  const std::string huge = "<kernel_shape = [1000000, 1000000], strides = [1000000, 1000000], ceil_mode = 1>";
  check_node("AveragePool " + huge, 19, {row}, {floats("[[[[4.5]]]]")});
  check_node("MaxPool " + huge, 12, {row}, {floats("[[[[9]]]]"), ints("[[[[3]]]]")});
  check_node("MaxPool <kernel_shape = [1000000, 1000003], pads = [999999, 999999, 0, 0]>", 12, {row},
             {floats("[[[[9]]]]")});
}

TEST_CASE("A fused normalization adds its half-precision inputs in float", "[ops]") {
  const Value large = of("float16", "[[[40000,-40000]]]");
  const Value ones = of("float16", "[1,1]");
  for (const char* op : {"com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization"})
    check_node(op, 1, {large, large, ones}, {of("float16", "[[[1,-1]]]")});
}

TEST_CASE("An empty Scan infers its output's shape through a captured constant", "[ops]") {
  check_model(model_of(R"(g (float[N,3] x) => (y) <int64[1] twice = {2}> {
    y = Scan (x) <num_scan_inputs = 1, body = b (float[M] item) => (seen) { seen = Tile (item, twice) }> })"),
              {at::zeros({0, 3})}, {at::zeros({0, 6})});
}

}  // namespace
}  // namespace rushlight::test
