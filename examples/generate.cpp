// Joins a tokenizer, a language model, greedy decoding and the decoder into one file:
//
//   example_generate FOLDER OUT.onnx
//   rushlight run OUT.onnx -i 'prompt="The meaning of life is"' -i new_tokens=20
//
// FOLDER holds the tokenizer's files and a model.onnx from input_ids to logits, as export_language_model.py writes
// them.
#include <rushlight/steps.h>

#include <iostream>

using namespace rushlight;
using namespace rushlight::trace;

int main(int count, char** words) try {
  require(count == 3, "usage: example_generate FOLDER OUT.onnx");
  const std::filesystem::path folder = words[1];
  const Model language_model = Model::load(folder / "model.onnx");

  Tracer tracer({.verify = true});
  const Traced prompt = tracer.input("prompt", Strings{{}, {"Hello"}});
  const Traced new_tokens = tracer.input("new_tokens", int_scalar(2));
  const Traced start = gpt2_tokens(prompt.unsqueeze(0), folder).ids;
  const Traced end_of_text = gpt2_tokens(tracer.constant(Names{"<|endoftext|>"}), folder).ids.reshape({});

  // The body is traced once. Each iteration adds the likeliest token, until that ends the text.
  const TracedList finished = tracer.loop(new_tokens, {start}, [&](const Traced&, const TracedList& states) {
    const Traced& ids = states[0];
    const Traced logits = tracer.call(language_model, {ids})[0];
    const Traced next = logits[0][-1].argmax();
    return Step{.states = {cat({ids, next.reshape({1, 1})}, 1)}, .keep_going = next != end_of_text};
  });

  const Traced text = gpt2_text(finished[0], folder)[0];
  std::cout << "traced: " << text.value().strings().items[0] << '\n';
  tracer.output("text", text);
  tracer.save(words[2]);
} catch (const Error& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
