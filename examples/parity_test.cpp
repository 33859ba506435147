// Asserts that a kernel of your own agrees with the operators that define it.
#include <ATen/ops/linspace.h>
#include <rushlight/parity.h>

#include <iostream>

int main() {
  using namespace rushlight;
  const Model model =
      Model::parse(R"(<ir_version: 10, opset_import: ["" : 21]> gelu (float[N] x) => (float[N] y) { y = Gelu (x) })");
  const at::Tensor x = at::linspace(-3, 3, 101);
  const at::Tensor exact = x.mul(0.5).mul(x.div(std::sqrt(2.0)).erf().add(1));
  const at::Tensor quick = x.mul(x.mul(1.702).sigmoid());

  const parity::Report good = parity::compare(model, {{"x", x}}, Feeds{{"y", exact}});
  const parity::Report bad = parity::compare(model, {{"x", x}}, Feeds{{"y", quick}});
  std::cout << good << "\n\n" << bad << '\n';
  return good.matches() && !bad.matches() ? 0 : 1;
}
