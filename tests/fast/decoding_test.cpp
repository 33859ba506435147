// A decoder's steps, and its cache.
#include <catch2/generators/catch_generators.hpp>

#include "tests/support.h"

namespace rushlight::test {
namespace {

Tensor int32s(const Ints& values) { return at::tensor(values, at::kLong).to(at::kInt); }

Model group_query(const std::string& attributes, const std::string& cache_type = "float") {
  return model_of(text(R"(g (float[] x, {0}[] k, {0}[] v, int32[] lasts, int32[] total) => (y, k2, v2) {{
    y, k2, v2 = com.microsoft.GroupQueryAttention <num_heads = 6, kv_num_heads = 2, {1}> (x, , , k, v, lasts, total, cos, sin) }})",
                       cache_type, attributes),
                  23, {{"cos", at::randn({300, 8})}, {"sin", at::randn({300, 8})}});
}

TEST_CASE("The tuned GroupQueryAttention agrees in prompts and steps, on growing and fixed caches",
          "[fast][decoding]") {
  at::manual_seed(1);
  const std::string attributes = GENERATE("do_rotary = 0", "do_rotary = 1, scale = 0.1",
                                          "do_rotary = 1, rotary_interleaved = 1, local_window_size = 3");
  const auto [length, kept, total, lasts] = GENERATE(table<int64_t, int64_t, int64_t, Ints>({{9, 0, 9, {8}},
                                                                                             {9, 0, 9, {8, 2, -1}},
                                                                                             {1, 250, 251, {250, 250}},
                                                                                             {1, 7, 8, {7, 3}},
                                                                                             {4, 250, 254, {253}},
                                                                                             {1, 20, 6, {5, 2}},
                                                                                             {9, 20, 9, {8}}}));
  CAPTURE(attributes, length, kept, total, lasts);
  const int64_t batch = std::ssize(lasts);
  const Model model = group_query(attributes);
  const Values inputs{at::randn({batch, length, 200}), at::randn({batch, 2, kept, 20}), at::randn({batch, 2, kept, 20}),
                      int32s(lasts), int32s({total})};
  CHECK(declined_operators(model, inputs).empty());
  check_plans_agree(model, inputs);
}

TEST_CASE("A cache of float16 is neither widened nor given back as floats", "[fast][decoding]") {
  at::manual_seed(2);
  Model model = group_query(GENERATE("do_rotary = 1", "softcap = 30.0"), "float16");
  model.graph.inputs[0].type.element = ElementType::kFloat16;
  CHECK(fast_operators(model) == Names{"Cast", "GroupQueryAttention", "Cast"});
  const auto halves = [](at::IntArrayRef shape) { return at::randn(shape).to(at::kHalf); };
  for (const int64_t length : {1, 10}) {
    check_plans_agree(model,
                      {halves({1, length, 200}), halves({1, 2, 220, 20}), halves({1, 2, 220, 20}),
                       int32s({219 + length}), int32s({220 + length})},
                      3e-3);
  }
}

TEST_CASE("A cache of fixed size is written in place only if it is given away", "[fast][decoding]") {
  at::manual_seed(3);
  const Session session(group_query("do_rotary = 1"));
  const Tensor keys = at::constant_pad_nd(at::randn({1, 2, 5, 20}), {0, 0, 0, 10});
  const Feeds feeds{{"x", at::randn({1, 1, 200})},
                    {"k", keys.clone()},
                    {"v", keys.clone()},
                    {"lasts", int32s({5})},
                    {"total", int32s({6})}};
  const Values expected = session.run(feeds);
  CHECK(feeds.at("k").tensor().equal(keys));

  Feeds one_cache = feeds;
  one_cache["v"] = feeds.at("k");
  check_equal(session.run(one_cache, {.given_away = {"k", "v"}}), expected, {0, 0});
  CHECK(feeds.at("k").tensor().equal(keys));

  const Values results = session.run(feeds, {.given_away = {"k"}, .destinations = {{"v2", feeds.at("v")}}});
  check_equal(results, expected, {0, 0});
  CHECK(results[1].tensor().data_ptr() == feeds.at("k").tensor().data_ptr());
  CHECK(results[2].tensor().is_same(feeds.at("v").tensor()));
}

TEST_CASE("A cache that is given away grows in place, and no earlier result changes", "[fast][decoding]") {
  const Session session(
      model_of("g (float[1,2,T,3] past, float[1,2,1,3] x) => (present) { present = Concat <axis = 2> (past, x) }"));
  const Tensor whole = at::randn({1, 2, 100, 3});
  const auto step = [&](const Tensor& past, const Tensor& x) {
    return session.run({{"past", past}, {"x", x}}, {.given_away = {"past"}})[0].tensor();
  };
  Tensors caches{at::empty({1, 2, 0, 3})};
  int64_t copies = 0;
  for (const Tensor& x : whole.split(1, 2)) {
    const Tensor past = caches.back();
    copies += caches.emplace_back(step(past, x)).data_ptr() == past.data_ptr() ? 0 : 1;
  }
  CHECK(copies <= 5);
  // A second continuation of one cache, as in a beam search.
  const Tensor other = at::zeros({1, 2, 1, 3});
  CHECK(step(caches[95], other).equal(at::cat({caches[95], other}, 2)));
  for (const Tensor& cache : caches) CHECK(cache.equal(whole.slice(2, 0, cache.size(2))));

  const Tensor kept = session.run({{"past", caches.back()}, {"x", other}})[0].tensor();
  CHECK(kept.is_contiguous());
  CHECK(!kept.is_alias_of(caches.back()));
}

TEST_CASE("A Concat of the cache alone does not hide that it grows", "[fast][decoding]") {
  const auto model = [](int axis) {
    return model_of(
        text("g (float[2,T] past, float[2,1] x) => (y) {{ all = Concat <axis = {}> (past)  "
             "y = Concat <axis = 1> (all, x) }}",
             axis));
  };
  const Values inputs{at::randn({2, 3}), at::randn({2, 1})};
  CHECK(fast_operators(model(-1)) == Names{"fused Concat"});
  check_plans_agree(model(-1), inputs);
  CHECK_THROWS_WITH(run(Session(model(2)), inputs), ContainsSubstring("axis 2"));
}

TEST_CASE("A Loop's state grows in place", "[fast][decoding]") {
  const Model model =
      model_of(R"(g (float[2,T] start, float[2,1] x) => (last, sums) <int64 n = {200}, bool always = {1}> {
    last, sums = Loop (n, always, start) <body = b (int64 i, bool go, float[2,T] past) => (bool on, float[2,U] present, float s) {
      present = Concat <axis = 1> (past, x)  s = ReduceSum <keepdims = 0> (present)  on = Identity (go) }> })");
  const Values inputs{at::randn({2, 3}), at::randn({2, 1})};
  check_plans_agree(model, inputs);
  struct Counter : Observer {
    int64_t copies = 0;
    void after(const Node& node, const Call& call) override {
      if (node.outputs[0] == "present") copies += call.output(0).tensor().is_alias_of(call.input(0).tensor()) ? 0 : 1;
    }
  } counter;
  run(Session(model), inputs, {.observer = &counter});
  CHECK(counter.copies > 0);
  CHECK(counter.copies < 10);
}

TEST_CASE("Attention reads heads that an export repeats where they lie", "[fast][decoding]") {
  at::manual_seed(4);
  const at::ScalarType type = GENERATE(at::kFloat, at::kHalf);
  const Model model = model_of(text(R"(g ({0}[1,6,S,8] q, {0}[1,2,T,8] k, {0}[1,2,T,8] v, int64[4] merged) => (y, size)
    <int64[1] third = {{2}}, int64[5] repeats = {{1, 1, 3, 1, 1}}> {{
    ku = Unsqueeze (k, third)  ke = Expand (ku, repeats)  kr = Reshape (ke, merged)  kt = Transpose <perm = [0, 1, 3, 2]> (kr)
    vu = Unsqueeze (v, third)  ve = Expand (vu, repeats)  vr = Reshape (ve, merged)  size = Shape (vr)
    s = MatMul (q, kt)  p = Softmax (s)  y = MatMul (p, vr) }})",
                                    name_of(type)));
  CHECK(!std::ranges::contains(fast_operators(model), "Transpose"));
  const auto noise = [&](at::IntArrayRef shape) { return at::randn(shape).to(type); };
  for (const int64_t queries : {1, 9}) {
    Values inputs{noise({1, 6, queries, 8}), noise({1, 2, 210, 8}), noise({1, 2, 210, 8}), ints("[1, 6, -1, 8]")};
    CHECK(declined_operators(model, inputs).empty());
    check_plans_agree(model, inputs, type == at::kHalf ? 5e-3 : 2e-5);
    inputs[3] = ints("[1, 1, -1, 8]");
    CHECK(declined_operators(model, inputs) == Names{"Attention"});
    check_plans_agree(model, inputs, type == at::kHalf ? 5e-3 : 2e-5);
  }
}

}  // namespace
}  // namespace rushlight::test
