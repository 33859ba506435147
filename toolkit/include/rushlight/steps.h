// Pre- and post-processing, as parts of a graph.
#pragma once

#include <filesystem>

#include "rushlight/trace.h"

namespace RUSHLIGHT_API rushlight {
namespace trace {

/// From the bytes of an image file to float[1, 3, height, width]: scaled with antialiasing until the crop is 87.5% of
/// the short side, cropped at the centre, and normalized by ImageNet's means and deviations.
Traced imagenet_input(const Traced& file, int64_t height = 224, int64_t width = 224);

struct Ranking {
  Traced probabilities;
  Traced indices;
  std::optional<Traced> labels;
};
/// Softmax over the last axis, and its `k` largest, or all if there are fewer.
Ranking top_k(const Traced& logits, int64_t k, const Names& labels = {});
/// A label on each line, a JSON list or object, or a Hugging Face config.json with "id2label".
Names load_labels(const std::filesystem::path& path);

/// Each is int64[texts, tokens], padded on the right.
struct Tokens {
  Traced ids;
  Traced mask;
};
/// `texts` is a vector of strings. `folder` holds tokenizer.json, or vocab.json and merges.txt.
Tokens gpt2_tokens(const Traced& texts, const std::filesystem::path& folder);
/// A string for each row of ids, without special tokens.
Traced gpt2_text(const Traced& ids, const std::filesystem::path& folder);
/// `folder` holds tokenizer.json or vocab.txt, and perhaps tokenizer_config.json.
Tokens bert_tokens(const Traced& texts, const std::filesystem::path& folder);

struct WrapOptions {
  enum class Pre : uint8_t { kNothing, kImageNet, kGpt2, kBert };
  Pre pre = Pre::kNothing;
  std::filesystem::path vocabulary;
  /// If positive, the first output becomes "labels", "probabilities" and "indices".
  int64_t top_k = 0;
  Names labels;
  const Registry* registry = &standard_registry();
};
/// The model between those steps. Its input becomes "image" or "text"; inputs that the step does not give remain.
Model wrap(const Model& model, const WrapOptions& options);

}  // namespace trace
}  // namespace RUSHLIGHT_API rushlight
