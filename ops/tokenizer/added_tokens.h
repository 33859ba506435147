#pragma once

#include "ops/tokenizer/pattern.h"
#include "ops/tokenizer/steps.h"

namespace rushlight::ops::tokenizer {

/// Tokens such as [MASK], which are found in a text before it is cut into words.
class AddedTokens {
 public:
  /// Takes those of tokenizer.json's "added_tokens" that are looked for in the normalized text, or, without a
  /// normalizer, those that are looked for before.
  AddedTokens(const Json& entries, const Normalizer* normalizer);

  /// Goes through valid UTF-8 in order. It appends the ids of these tokens, and calls `encode` on what lies between.
  void split(std::string_view text, Ints& ids, const std::function<void(std::string_view)>& encode) const;

 private:
  struct Token {
    std::string content;
    int64_t id;
    bool is_single_word;
    bool strips_left;
    bool strips_right;
  };

  bool is_inside_a_word(std::string_view before, std::string_view after) const;

  std::array<std::vector<Token>, 256> by_first_byte_;  // The longest first.
  Pattern word_character_{kWordCharacter};
};

}  // namespace rushlight::ops::tokenizer
