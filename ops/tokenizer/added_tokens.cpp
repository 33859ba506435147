#include "ops/tokenizer/added_tokens.h"

#include <algorithm>

#include "ops/unicode.h"

namespace rushlight::ops::tokenizer {
namespace {

bool continues_a_character(char byte) { return (byte & 0xC0) == 0x80; }

// Each is empty if the text is.
std::string_view first_character(std::string_view text) {
  return text.empty()
             ? text
             : std::string_view(text.begin(), std::find_if_not(text.begin() + 1, text.end(), continues_a_character));
}
std::string_view last_character(std::string_view text) {
  return text.empty() ? text
                      : std::string_view(std::find_if_not(text.rbegin(), text.rend(), continues_a_character).base() - 1,
                                         text.end());
}

size_t size_if_blank(std::string_view character) {
  return !character.empty() && is_blank(decode_utf8(character)[0]) ? character.size() : 0;
}

}  // namespace

AddedTokens::AddedTokens(const Json& entries, const Normalizer* normalizer) {
  for (const Json& entry : entries) {
    if (entry.value("normalized", !entry.value("special", false)) != (normalizer != nullptr)) continue;
    const std::string content =
        normalizer ? (*normalizer)(entry.at("content")) : entry.at("content").get<std::string>();
    if (content.empty()) continue;
    by_first_byte_[static_cast<uint8_t>(content[0])].push_back(
        {content, entry.at("id"), entry.value("single_word", false), entry.value("lstrip", false),
         entry.value("rstrip", false)});
  }
  for (auto& tokens : by_first_byte_)
    std::ranges::stable_sort(tokens, std::greater{}, [](const Token& token) { return token.content.size(); });
}

bool AddedTokens::is_inside_a_word(std::string_view before, std::string_view after) const {
  const auto is_of_a_word = [&](std::string_view character) {
    return !character.empty() && word_character_.cut(character)[0].is_match;
  };
  return is_of_a_word(last_character(before)) || is_of_a_word(first_character(after));
}

void AddedTokens::split(std::string_view text, Ints& ids, const std::function<void(std::string_view)>& encode) const {
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const std::vector<Token>& candidates = by_first_byte_[static_cast<uint8_t>(text[at])];
    const auto token =
        std::ranges::find_if(candidates, [&](const Token& one) { return text.substr(at).starts_with(one.content); });
    size_t begin = at;
    at += token == candidates.end() ? 1 : token->content.size();
    if (token == candidates.end() ||
        (token->is_single_word && is_inside_a_word(text.substr(0, begin), text.substr(at))))
      continue;
    while (const size_t blank =
               token->strips_left && begin > done ? size_if_blank(last_character(text.substr(0, begin))) : 0)
      begin -= blank;
    if (begin > done) encode(text.substr(done, begin - done));
    ids.push_back(token->id);
    done = at;
    while (const size_t blank = token->strips_right ? size_if_blank(first_character(text.substr(done))) : 0)
      done += blank;
  }
  if (done < text.size()) encode(text.substr(done));
}

}  // namespace rushlight::ops::tokenizer
