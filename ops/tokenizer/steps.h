// The steps of a Hugging Face tokenizer before its model, each made from its entry in tokenizer.json.
#pragma once

#include <functional>
#include <nlohmann/json.hpp>

#include "rushlight/value.h"

namespace rushlight::ops::tokenizer {

using Json = nlohmann::json;

using Normalizer = std::function<std::string(std::string text)>;
/// Throws, naming it, for a kind that is not supported. Null is the one that changes nothing.
Normalizer make_normalizer(const Json& entry);

/// Cuts each word into smaller ones.
using PreTokenizer = std::function<Names(Names words)>;
PreTokenizer make_pre_tokenizer(const Json& entry);

/// The steps of an entry in order, with those of a Sequence in its place. `list` is the key that a Sequence has them
/// under.
std::vector<Json> steps_of(const Json& entry, const std::string& list);

/// What Hugging Face's own patterns mean by \w. Oniguruma's also has fractions and superscripts.
inline constexpr const char* kWordCharacter = R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}])";
/// Unicode's White_Space.
bool is_blank(char32_t character);

}  // namespace rushlight::ops::tokenizer
