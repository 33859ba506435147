#pragma once

#include "ops/common.h"

namespace rushlight::ops::tokenizer {

/// From texts to the ids that Hugging Face's `tokenizers` gives, padded on the right, and their mask. The attribute
/// "rules" is a tokenizer.json without its vocabulary and merges, which are "vocab" and "merges" as for GPT2Tokenizer.
Kernel hugging_face_tokenizer(const Node& node);

}  // namespace rushlight::ops::tokenizer
