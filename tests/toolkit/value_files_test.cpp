#include "rushlight/value_files.h"

#include "rushlight/display.h"
#include "rushlight/files.h"
#include "tests/support.h"

namespace rushlight::test {
namespace {

using namespace std::string_literals;

// A file as NumPy's format description lays it out.
std::string npy(const std::string& dtype, const std::string& shape, const std::string& data, bool fortran = false,
                char version = 1) {
  const std::string header =
      text("{{'descr': '{}', 'fortran_order': {}, 'shape': {}, }}\n", dtype, fortran ? "True" : "False", shape);
  return "\x93NUMPY"s + version + '\0' + static_cast<char>(header.size()) + std::string(version == 1 ? 1 : 3, '\0') +
         header + data;
}

TEST_CASE("A JSON file is read as Windows saves it", "[toolkit]") {
  const TemporaryFolder folder;
  write_file(folder / "X.JSON", "\xEF\xBB\xBF[1,\r\n2]\r\n");
  check_equal({load_value(folder / "X.JSON", Type::tensor(ElementType::kFloat, {2}))}, {floats("[1,2]")});
}

TEST_CASE("JSON is read as Python writes NaN and the infinities", "[toolkit]") {
  check_equal({floats("[1,\nNaN, -Infinity, Infinity]")}, {at::tensor({1.0F, NAN, -HUGE_VALF, HUGE_VALF})});
  const Value map = Map{Strings{{1}, {"\"NaN"}}, at::tensor({NAN})};
  check_equal({parse_literal(R"({"\"NaN": NaN})", Type::of(map))}, {map});
  CHECK_THROWS_WITH(of("string", "[NaN]"), ContainsSubstring("not valid JSON"));
}

TEST_CASE("npy files are read in every order, byte order and version", "[toolkit]") {
  check_equal({parse_npy(npy("|u1", "(2, 3)", "\1\2\3\4\5\6", true))}, {of("uint8", "[[1,3,5],[2,4,6]]")});
  check_equal({parse_npy(npy(">i2", "(2,)", "\1\2\xff\xfe", false, 2))}, {of("int16", "[258,-2]")});
  check_equal({parse_npy(npy("<f4", "()", "\0\0\0\x40"s, false, 3))}, {floats("2")});
  check_equal({parse_npy(npy("<f4", "(0, 3)", ""))}, {at::zeros({0, 3})});
  check_equal({parse_npy(npy("<U2", "(1,)", "\xe9\0\0\0\0\0\0\0"s))}, {of("string", R"(["é"])")});
  CHECK_THROWS_WITH(parse_npy(npy("|O", "(1,)", "")), ContainsSubstring("pickled"));
  CHECK_THROWS_WITH(parse_npy(npy("<f4", "(9,)", "1234")), ContainsSubstring("truncated"));
}

TEST_CASE("Values come back from files as they went in", "[toolkit]") {
  const TemporaryFolder folder;
  const Value words = of("string", R"([["naïve", ""]])");
  save_npz(folder / "a.npz", {{"a/b:0", words}, {"mask", of("bool", "[true,false]")}});
  const Feeds loaded = load_npz(folder / "a.npz");
  check_equal({loaded.at("a/b:0"), loaded.at("mask")}, {words, of("bool", "[true,false]")});

  const Value map = Map{of("string", R"(["x", "y"])"), floats("[1,2]")};
  for (const Value& value : Values{words, of("uint2", "[3,0,1,2,3]"), of("bfloat16", "1.5"), map, Sequence{{map, map}},
                                   Sequence{}, Value{}}) {
    save_proto_value(folder / "v.pb", {"name", value});
    check_equal({load_value(folder / "v.pb", Type::of(value))}, {value});
    CHECK(proto_value_name(folder / "v.pb") == "name");
  }
}

TEST_CASE("Literals take the declared type, and nothing is rounded into an integer", "[toolkit]") {
  CHECK(to_ints(ints("[[1,2],[3,9007199254740993]]").tensor()) == Ints{1, 2, 3, 9007199254740993});
  CHECK(describe(of("float16", "[[],[]]")) == "float16[2,0]");
  CHECK_THROWS_WITH(of("uint8", "[256]"), "256 does not fit uint8");
  CHECK_THROWS_WITH(ints("1.5"), "1.5 does not fit int64");
  CHECK_THROWS_WITH(floats("[[1],[2,3]]"), ContainsSubstring("ragged"));
  CHECK_THROWS_WITH(floats("[1,"), ContainsSubstring("not valid JSON"));
  const Value map = Map{ints("[3]"), floats("[0.5]")};
  check_equal({parse_literal(R"({"3": 0.5})", Type::of(map))}, {map});
}

TEST_CASE("Values differ by type, shape, any integer, or a float beyond the tolerance", "[toolkit]") {
  CHECK(find_difference(floats("[1]"), of("double", "[1]")) == "it is float[1], expected double[1]");
  CHECK(find_difference(ints("[[1,9007199254740993]]"), ints("[[1,9007199254740992]]")) ==
        "1 of 2 elements differ; at [0,1] it is 9007199254740993, expected 9007199254740992");
  CHECK(find_difference(floats("1.002"), floats("1")));
  CHECK(find_difference(floats(R"("nan")"), floats("1")));
  CHECK(find_difference(floats("1e38"), floats(R"("inf")")));
  CHECK(find_difference(Sequence{{floats("1")}}, Sequence{{floats("2")}}));
  CHECK_FALSE(find_difference(floats(R"([1.0005,"nan","inf"])"), floats(R"([1,"nan","inf"])")));
}

TEST_CASE("A preview is short, and safe for a terminal", "[toolkit]") {
  CHECK(preview(ints("[[1,2],[3,4]]")) == "[[1, 2], [3, 4]]");
  CHECK(preview(at::arange(1000)) == "[0, 1, 2, 3, 4, 5, 6, 7, ..., 992, 993, 994, 995, 996, 997, 998, 999]");
  CHECK(preview(at::zeros({9, 9, 9, 9, 9, 9})).size() < 400);
  CHECK(printable("é\x1b[2J") == "é\\x1b[2J");
}

}  // namespace
}  // namespace rushlight::test
