#include "rushlight/files.h"
#include "tests/support.h"

namespace rushlight::test {
namespace {

// Protobuf's encoding of one length-delimited field with a short content.
std::string field(int number, const std::string& content) {
  return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(content.size())} + content;
}

// A model whose only output is an initializer of two floats, with `storage` as the rest of its TensorProto.
std::string model_with_weight(const std::string& storage) {
  const std::string tensor = "\x08\x02\x10\x01" + field(8, "w") + storage;
  return "\x08\x08" + field(7, field(5, tensor) + field(12, field(1, "w")));
}

std::string stored_in(const std::string& location) {
  return field(13, field(1, "location") + field(2, location)) + "\x70\x01";
}

const std::string kOneAndTwo("\x00\x00\x80\x3f\x00\x00\x00\x40", 8);

TEST_CASE("A model keeps everything through save and load", "[runtime]") {
  Model model = model_of(R"(
    g (float[N,2] x, seq(int64[]) s, map(string, float) m, optional(bool) o) => (float[N,2] y) <string[2] words = {"a", "b"}> {
      [first] t = local.Scale <factor = 3.0, names = ["p", "q"], sizes = [1, 2]> (x)
      y = If (o) <then_branch = a () => (u) { u = Neg (t) }, else_branch = b () => (v) { v = Abs (t) }>
    }
    <domain: "local", opset_import: ["" : 18]>
    Scale <factor, unused: int = 4> (a) => (b) { f = Constant <value_float: float = @factor> ()  b = Mul (a, f) })",
                         21, {{"nibbles", of("int4", "[-8,7,1]")}, {"small", of("float8e4m3fn", "[0.5,448]")}});
  model.metadata = {{"author", "nobody"}};
  model.graph.nodes[0].annotations = field(6, "a node's doc string");
  model.graph.sparse_initializers.push_back({{"sparse", floats("[5]")}, {"", ints("[3]")}, {2, 2}});
  const TemporaryFolder folder;
  model.save(folder / "model.onnx");
  const Model loaded = Model::load(folder / "model.onnx");

  CHECK(loaded.to_bytes() == model.to_bytes());
  CHECK(loaded.metadata == model.metadata);
  CHECK(loaded.opsets.at("") == 21);
  CHECK(describe(loaded.graph.inputs[0].type) == "float[N,2]");
  CHECK(describe(loaded.graph.inputs[2].type) == "map(string, float[])");
  CHECK(loaded.graph.nodes[0].annotations == field(6, "a node's doc string"));
  CHECK(loaded.graph.nodes[0].attr<Names>("names") == Names{"p", "q"});
  CHECK(loaded.graph.nodes[1].attr<Graph>("else_branch").nodes[0].op_type == "Abs");
  CHECK(loaded.functions[0].nodes[0].attr<AttributeReference>("value_float").name == "factor");
  CHECK(std::get<int64_t>(loaded.functions[0].defaults.at("unused").value) == 4);
  check_equal({loaded.graph.initializers[1].value, loaded.graph.sparse_initializers[0].dense()},
              {of("int4", "[-8,7,1]"), floats("[[0,0],[0,5]]")});
}

TEST_CASE("An edited model runs as edited", "[runtime]") {
  Model model = model_of("g (float[2] x) => (y) { y = Neg (x) }");
  model.graph.nodes[0].op_type = "Relu";
  check_model(Model::from_bytes(model.to_bytes()), {floats("[-1,2]")}, {floats("[0,2]")});
}

TEST_CASE("Weights are read from raw bytes and from typed fields", "[runtime]") {
  for (const int number : {9, 4}) {
    check_equal({Model::from_bytes(model_with_weight(field(number, kOneAndTwo))).graph.initializers[0].value},
                {floats("[1,2]")});
  }
  CHECK_THROWS_WITH(Model::from_bytes(model_with_weight(field(9, "abc"))),
                    ContainsSubstring("3 bytes of data, but float[2] needs 8"));
}

TEST_CASE("External data is read only from the model's folder", "[runtime]") {
  const TemporaryFolder folder;
  fs::create_directories(folder / "snapshot");
  const fs::path path = folder / "snapshot/model.onnx";
  write_file(path, model_with_weight(stored_in("w.bin")));
  CHECK_THROWS_WITH(Model::load(path), ContainsSubstring("w.bin' is missing"));
  write_file(folder / "snapshot/w.bin", kOneAndTwo.substr(1));
  CHECK_THROWS_WITH(Model::load(path), ContainsSubstring("too short"));
  write_file(folder / "snapshot/w.bin", kOneAndTwo);
  check_equal({Model::load(path).graph.initializers[0].value}, {floats("[1,2]")});
  CHECK_THROWS_WITH(Model::from_bytes(read_file(path)), ContainsSubstring("no folder was given"));

  SECTION("not from beside it") {
    write_file(folder / "secret", kOneAndTwo);
    fs::create_symlink("../secret", folder / "snapshot/link");
    for (const char* location : {"../secret", "link"}) {
      write_file(path, model_with_weight(stored_in(location)));
      CHECK_THROWS_WITH(Model::load(path), ContainsSubstring("outside the model's folder"));
    }
  }
  SECTION("or from the folder of blobs that both are links into") {
    fs::rename(folder / "snapshot", folder / "blobs");
    fs::create_directories(folder / "snapshot");
    for (const std::string name : {"model.onnx", "w.bin"})
      fs::create_symlink("../blobs/" + name, folder / "snapshot" / name);
    check_equal({Model::load(path).graph.initializers[0].value}, {floats("[1,2]")});
  }
}

TEST_CASE("What is not a model is refused", "[runtime]") {
  const std::string whole = model_with_weight(field(9, kOneAndTwo));
  CHECK_THROWS_WITH(Model::from_bytes(""), ContainsSubstring("empty"));
  CHECK_THROWS_WITH(Model::from_bytes("<html></html>"), ContainsSubstring("not an ONNX model"));
  for (size_t size = 1; size < whole.size(); ++size) CHECK_THROWS_AS(Model::from_bytes(whole.substr(0, size)), Error);
}

TEST_CASE("A failed write leaves the old file", "[runtime]") {
  const TemporaryFolder folder;
  write_file(folder / "kept", "old");
  CHECK_THROWS_WITH(write_file(folder / "kept", [](std::ostream& file) { file << "new", fail("the disk is full"); }),
                    ContainsSubstring("the disk is full"));
  CHECK(read_file(folder / "kept") == "old");
  CHECK(std::distance(fs::directory_iterator(folder.path()), {}) == 1);
}

}  // namespace
}  // namespace rushlight::test
