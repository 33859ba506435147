#pragma once

#include <array>

#include "ops/contrib/common.h"

namespace rushlight::ops::contrib {

/// A token, and the bytes of the text that it stands for.
struct Token {
  int64_t id;
  int64_t begin;
  int64_t end;
};

/// A byte-level BPE vocabulary and its merges, in the form of GPT-2's files.
class BytePairs {
 public:
  /// `word_end` is what a vocabulary such as CLIP's appends to the last byte of a word. If `unknown` is empty, a byte
  /// that the vocabulary lacks is dropped. With `takes_whole_words`, a word that is an entry is not merged from its
  /// bytes.
  BytePairs(std::string_view vocabulary_json, std::string_view merges, const std::string& unknown,
            const std::string& word_end, bool takes_whole_words = true);

  /// A token that the vocabulary lacks is given the next free id.
  int64_t ensure(const std::string& token);
  /// Appends the tokens of a word that starts at `offset`, in time n log n.
  void encode(std::string_view word, int64_t offset, std::vector<Token>& tokens) const;

 private:
  static constexpr int32_t kDropped = -1;

  struct Merge {
    uint32_t rank;
    int32_t id;
  };

  const Merge* find_merge(int32_t left, int32_t right) const;

  TextMap<int32_t> ids_;    // By the vocabulary's own spelling.
  TextMap<int32_t> words_;  // By bytes.
  std::unordered_map<uint64_t, Merge> merges_;
  std::array<int32_t, 256> byte_ids_{};
  std::array<int32_t, 256> last_byte_ids_{};
};

}  // namespace rushlight::ops::contrib
