#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

struct re_pattern_buffer;

namespace rushlight::ops::tokenizer {

/// A regular expression of Oniguruma, the engine that tokenizer.json's patterns are written for. They look ahead,
/// which RE2 cannot.
class Pattern {
 public:
  explicit Pattern(std::string_view expression, bool is_literal = false);

  struct Stretch {
    std::string_view text;
    bool is_match;
  };
  /// Valid UTF-8, cut into the matches and what lies between them. None is empty.
  std::vector<Stretch> cut(std::string_view text) const;

 private:
  std::shared_ptr<re_pattern_buffer> compiled_;
};

}  // namespace rushlight::ops::tokenizer
