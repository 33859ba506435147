// Loads a model and runs it: example_embed models/if.onnx
#include <ATen/ops/tensor.h>
#include <rushlight/session.h>

#include <iostream>

int main(int count, char** words) {
  if (count != 2) return 2;
  const rushlight::Session session(words[1]);
  const at::Tensor x = at::tensor({3.0F, 4.0F});
  const at::Tensor y = session.run({{session.inputs()[0].name, x}})[0].tensor();
  std::cout << session.outputs()[0].name << " = " << y[0].item<float>() << ", " << y[1].item<float>() << '\n';
}
