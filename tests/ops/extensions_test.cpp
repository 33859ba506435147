// com.microsoft and ai.onnx.contrib. tests/differential compares their results with the libraries that define them.
#include "rushlight/files.h"
#include "rushlight/value_files.h"
#include "tests/support.h"

namespace rushlight::test {
namespace {

Model contrib_model(const std::string& op, const Values& inputs, const std::map<std::string, std::string>& tables) {
  Model model = node_model("ai.onnx.contrib." + op, 1, inputs);
  for (const auto& [key, table] : tables) model.graph.nodes[0].attributes[key] = {table};
  return model;
}

const std::map<std::string, std::string> kBytePairs{{"vocab", R"({"a": 0, "b": 1, "aa": 2, "ab": 3, "\u0120": 4})"},
                                                    {"merges", "#header\r\na b\r\na a\r\n"}};

TEST_CASE("Byte pairs merge by rank, then from the left, however long the word", "[ops]") {
  const Values text{of("string", R"(["aaab a", "aaa<|endoftext|>"])")};
  check_model(contrib_model("GPT2Tokenizer", text, kBytePairs), text, {ints("[[2,3,4,0],[2,0,5,0]]")});
  const Values word{Strings{{1}, {std::string(1'000'000, 'a')}}};
  check_equal(run(Session(contrib_model("GPT2Tokenizer", word, kBytePairs)), word),
              {at::full({1, 500'000}, 2, at::kLong)});
}

TEST_CASE("BpeDecoder decodes each row apart", "[ops]") {
  const Values ids{ints("[[0,2],[1,9]]")};
  check_model(
      contrib_model("BpeDecoder", ids, {{"id_vocab", "hi\n\nĠyou"}, {"byte_decoder", "288\t32"}, {"unk_token", "?"}}),
      ids, {of("string", R"(["hi you", "?"])")});
}

// ONNX Runtime defines this operator, but has no kernel to compare with.
TEST_CASE("QLinearReduceMean averages the real values", "[ops]") {
  check_node("com.microsoft.QLinearReduceMean <axes = [1], keepdims = 0>", 1,
             {of("uint8", "[[2,4,12],[0,1,2]]"), floats("0.5"), of("uint8", "2"), floats("0.25"), of("uint8", "10")},
             {of("uint8", "[18,8]")});
}

// Two experts that multiply by 1 and by 2, and a router that gives the second 3/4.
TEST_CASE("QMoE normalizes the weights of the chosen experts only if it is asked to", "[ops]") {
  const Values inputs{floats("[[4]]"),     floats("[[0,1.0986123]]"), of("uint8", "[[[129]],[[130]]]"),
                      floats("[[1],[1]]"), floats("[[0],[0]]"),       of("uint8", "[[[129]],[[129]]]"),
                      floats("[[1],[1]]")};
  check_node("com.microsoft.QMoE <expert_weight_bits = 8, k = 1>", 1, inputs, {floats("[[6]]")});
  check_node("com.microsoft.QMoE <expert_weight_bits = 8, k = 1, normalize_routing_weights = 1>", 1, inputs,
             {floats("[[8]]")});
}

// ONNX Runtime takes no padding beside a sliding cache. All scores are equal, so a row is the mean of what it sees.
TEST_CASE("A padded prompt leaves its real tokens in a sliding cache, and rows that see no key are zero", "[ops]") {
  const Tensor zeros = at::zeros({2, 4, 1});
  const Tensor empty = at::zeros({2, 1, 2, 1});
  const Tensor values = at::arange(1, 9, at::kFloat).view({2, 4, 1});
  check_node(
      "com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1, local_window_size = 2, sliding_window_cache "
      "= 1>",
      1, {zeros, zeros, values, empty, empty, of("int32", "[3,0]"), of("int32", "4")},
      {floats("[[[1],[1.5],[2.5],[3.5]],[[5],[5],[0],[0]]]"), empty, floats("[[[[3],[4]]],[[[5],[0]]]]")});
}

TEST_CASE("A file in ONNX Runtime's blocked layout is refused with the way to a portable one", "[ops]") {
  Model model = node_model("Relu", 21, {floats("[1]")});
  model.opsets[model.graph.nodes[0].domain = "com.microsoft.nchwc"] = 1;
  CHECK_THROWS_WITH(Session(model), ContainsSubstring("ORT_ENABLE_EXTENDED"));
}

TEST_CASE("Invalid text, tables and images are refused with the cause", "[ops]") {
  const Values text{Strings{{1}, {"a\xff"}}};
  CHECK_THROWS_WITH(run(Session(contrib_model("GPT2Tokenizer", text, kBytePairs)), text),
                    ContainsSubstring("not valid UTF-8 at byte 1"));
  CHECK_THROWS_WITH(Session(contrib_model("GPT2Tokenizer", text, {{"vocab", "{"}, {"merges", "a b"}})),
                    ContainsSubstring("'vocab' must be a JSON object"));
  CHECK_THROWS_WITH(Session(contrib_model("StringToVector", text, {{"map", "a\t1 x"}, {"unk", "0 0"}})),
                    ContainsSubstring("'x' in a table is not an integer"));
  CHECK_THROWS_WITH(Session(contrib_model("BertTokenizer", text, {{"vocab_file", "[UNK]"}})),
                    ContainsSubstring("'cls_token'"));
  if (!decodes_images()) return;
  const Values bytes{of("uint8", "[255,216,255,224,0,0,0,0]")};
  CHECK_THROWS_WITH(run(Session(contrib_model("DecodeImage", bytes, {})), bytes), ContainsSubstring("damaged"));
}

TEST_CASE("Text and image files are read as the input's type shows", "[toolkit]") {
  const TemporaryFolder folder;
  const auto load = [&](const std::string& content, ElementType type, const Ints& shape) {
    write_file(folder / "file", content);
    return load_value(folder / "file", Type::tensor(type, shape));
  };
  check_equal({load("\xEF\xBB\xBFone\r\n\r\nthree\r\n", ElementType::kString, {-1, 1})},
              {of("string", R"([["one"], [""], ["three"]])")});
  CHECK_THROWS_WITH(load("one\n\xff", ElementType::kString, {-1}), ContainsSubstring("line 2 is not valid UTF-8"));
  const std::string image = "P6 2 1 255\n\1\2\3\4\5\6";
  CHECK(load(image, ElementType::kUInt8, {-1}).shape() == Ints{17});
  check_equal({load(image, ElementType::kUInt8, {-1, -1, 3})}, {of("uint8", "[[[1,2,3],[4,5,6]]]")});
  check_equal({load(image, ElementType::kFloat, {1, 3, -1, -1})}, {floats("[[[[1,4]],[[2,5]],[[3,6]]]]")});
  CHECK_THROWS_WITH(load(image, ElementType::kFloat, {-1, -1, -1}),
                    ContainsSubstring("does not show where its channels go"));
}

TEST_CASE("The optimizer's operators are fused like the standard ones", "[fast]") {
  at::manual_seed(1);
  const Model model = model_of(R"(g (float[2,5,64] x) => (y) {
    p = com.microsoft.MatMulNBits <K = 64, N = 64, block_size = 32> (x, codes, scales)
    g = com.microsoft.BiasGelu (p, v)
    a = com.microsoft.Attention <num_heads = 4> (g, w, bias)
    y = com.microsoft.SkipLayerNormalization (a, x, v, v) })",
                               17,
                               {{"codes", at::randint(256, {64, 2, 16}, at::kByte)},
                                {"scales", at::rand({128}) / 30},
                                {"v", at::randn({64})},
                                {"w", at::randn({64, 192}) / 8},
                                {"bias", at::randn({192})}});
  CHECK(join(fast_operators(model)).starts_with("fused Linear, fused Linear, fused ProjectedAttention"));
  check_plans_agree(model, {at::randn({2, 5, 64})});
}

}  // namespace
}  // namespace rushlight::test
