#include <utf8proc.h>

#include <algorithm>

#include "ops/tokenizer/pattern.h"
#include "ops/tokenizer/steps.h"
#include "ops/unicode.h"
#include "support/text.h"

namespace rushlight::ops::tokenizer {
namespace {

utf8proc_category_t category_of(char32_t character) {
  return utf8proc_category(static_cast<utf8proc_int32_t>(character));
}

// `append(result, character)` says what becomes of each character.
template <class Append>
Normalizer by_character(Append append) {
  return [append](const std::string& text) {
    std::string result;
    for (const char32_t character : decode_utf8(text)) append(result, character);
    return result;
  };
}

Normalizer normal_form(const std::string& name) {
  const int options = UTF8PROC_STABLE | (name.ends_with('C') ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                      (name.starts_with("NFK") ? UTF8PROC_COMPAT : 0);
  return [options](const std::string& text) {
    utf8proc_uint8_t* mapped = nullptr;
    const utf8proc_ssize_t size = utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text),
                                               &mapped, static_cast<utf8proc_option_t>(options));
    const std::unique_ptr<utf8proc_uint8_t, decltype(&free)> owner(mapped, free);
    require(size >= 0, "the text cannot be normalized: {}", utf8proc_errmsg(size));
    return std::string(mapped, mapped + size);
  };
}

void append_lowercase(std::string& result, char32_t character) {
  append_utf8(result, static_cast<char32_t>(utf8proc_tolower(static_cast<utf8proc_int32_t>(character))));
  if (character == U'İ') append_utf8(result, U'\u0307');  // The one capital that becomes two characters.
}

void append_unless_accent(std::string& result, char32_t character) {
  if (category_of(character) != UTF8PROC_CATEGORY_MN) append_utf8(result, character);
}

void append_unless_mark(std::string& result, char32_t character) {
  if (category_of(character) < UTF8PROC_CATEGORY_MN || category_of(character) > UTF8PROC_CATEGORY_ME)
    append_utf8(result, character);
}

void append_cleaned(std::string& result, char32_t character) {
  const utf8proc_category_t category = category_of(character);
  const bool is_control =
      category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_CO;
  const bool is_dropped =
      (is_control && character != '\t' && character != '\n' && character != '\r') || character == U'\uFFFD';
  if (!is_dropped) append_utf8(result, is_blank(character) ? U' ' : character);
}

void append_ideographs_apart(std::string& result, char32_t character) {
  constexpr auto kIdeographs = std::to_array<std::pair<char32_t, char32_t>>({{0x3400, 0x4DBF},
                                                                             {0x4E00, 0x9FFF},
                                                                             {0xF900, 0xFAFF},
                                                                             {0x20000, 0x2A6DF},
                                                                             {0x2A700, 0x2B81F},
                                                                             {0x2B920, 0x2CEAF},
                                                                             {0x2F800, 0x2FA1F}});
  const bool is_ideograph = std::ranges::any_of(
      kIdeographs, [&](const auto& range) { return character >= range.first && character <= range.second; });
  if (is_ideograph) result += ' ';
  append_utf8(result, character);
  if (is_ideograph) result += ' ';
}

void add_bert_steps(const Json& entry, std::vector<Normalizer>& steps) {
  const bool lowers = entry.value("lowercase", true);
  const Json strips = entry.value("strip_accents", Json());
  if (entry.value("clean_text", true)) steps.push_back(by_character(append_cleaned));
  if (entry.value("handle_chinese_chars", true)) steps.push_back(by_character(append_ideographs_apart));
  if (strips.is_null() ? lowers : strips.get<bool>())
    steps.insert(steps.end(), {normal_form("NFD"), by_character(append_unless_accent)});
  if (lowers) steps.push_back(by_character(append_lowercase));
}

Normalizer replace(const Pattern& pattern, const std::string& content) {
  return [=](const std::string& text) {
    std::string result;
    for (const Pattern::Stretch& stretch : pattern.cut(text)) result += stretch.is_match ? content : stretch.text;
    return result;
  };
}

}  // namespace

bool is_blank(char32_t character) {
  const utf8proc_category_t category = category_of(character);
  return (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP) ||
         (character >= '\t' && character <= '\r') || character == 0x85;
}

std::vector<Json> steps_of(const Json& entry, const std::string& list) {
  std::vector<Json> steps;
  for (std::vector<const Json*> waiting{&entry}; !waiting.empty();) {
    const Json& next = *waiting.back();
    waiting.pop_back();
    if (next.is_null()) continue;
    if (next.at("type") != "Sequence") {
      steps.push_back(next);
      continue;
    }
    for (auto inner = next.at(list).rbegin(); inner != next.at(list).rend(); ++inner) waiting.push_back(&*inner);
  }
  return steps;
}

Normalizer make_normalizer(const Json& entry) {
  std::vector<Normalizer> steps;
  for (const Json& step : steps_of(entry, "normalizers")) {
    const std::string type = step.at("type");
    if (type == "BertNormalizer") {
      add_bert_steps(step, steps);
    } else if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
      steps.push_back(normal_form(type));
    } else if (type == "Lowercase") {
      steps.push_back(by_character(append_lowercase));
    } else if (type == "StripAccents") {
      steps.push_back(by_character(append_unless_mark));
    } else if (type == "Strip") {
      if (step.at("strip_left")) steps.push_back(replace(Pattern(R"(\A\s+)"), ""));
      if (step.at("strip_right")) steps.push_back(replace(Pattern(R"((?<!\s)\s++\z)"), ""));
    } else if (type == "Replace") {
      const Json& pattern = step.at("pattern");
      steps.push_back(
          replace(Pattern(pattern.front().get<std::string>(), pattern.contains("String")), step.at("content")));
    } else if (type == "Prepend") {
      steps.emplace_back([prefix = step.at("prepend").get<std::string>()](const std::string& text) {
        return text.empty() ? text : prefix + text;
      });
    } else {
      fail("the normalizer {} is not supported", type);
    }
  }
  return [steps](std::string text) {
    for (const Normalizer& step : steps) text = step(std::move(text));
    return text;
  };
}

}  // namespace rushlight::ops::tokenizer
