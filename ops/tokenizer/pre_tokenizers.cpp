#include <algorithm>

#include "ops/tokenizer/pattern.h"
#include "ops/tokenizer/steps.h"
#include "support/text.h"

namespace rushlight::ops::tokenizer {
namespace {

// The ASCII symbols count as punctuation, though Unicode does not call all of them that.
constexpr const char* kPunctuation = R"([\p{P}!-/:-@\[-`{-~])";
constexpr const char* kGpt2Words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// What becomes of the matches.
enum class Behaviour : uint8_t { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

Behaviour behaviour_of(const Json& entry) {
  static const Names kNames{"Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"};
  const std::string name = entry.value("behavior", "Isolated");
  const auto found = std::ranges::find(kNames, name);
  require(found != kNames.end(), "the behavior {} is not supported", name);
  return static_cast<Behaviour>(found - kNames.begin());
}

bool joins(Behaviour behaviour, bool was_match, bool is_match) {
  switch (behaviour) {
    case Behaviour::kMergedWithPrevious: return is_match && !was_match;
    case Behaviour::kMergedWithNext: return was_match && !is_match;
    case Behaviour::kContiguous: return is_match == was_match;
    default: return false;
  }
}

PreTokenizer split(const Pattern& pattern, Behaviour behaviour, bool inverts = false) {
  return [=](const Names& words) {
    Names parts;
    for (const std::string& word : words) {
      std::optional<bool> was_match;
      for (const Pattern::Stretch& stretch : pattern.cut(word)) {
        const bool is_match = stretch.is_match != inverts;
        if (was_match && joins(behaviour, *was_match, is_match)) {
          parts.back() += stretch.text;
        } else if (!is_match || behaviour != Behaviour::kRemoved) {
          parts.emplace_back(stretch.text);
        }
        was_match = is_match;
      }
    }
    return parts;
  };
}

Names with_prefix_space(Names words) {
  for (std::string& word : words) {
    if (!word.starts_with(' ')) word.insert(0, " ");
  }
  return words;
}

}  // namespace

PreTokenizer make_pre_tokenizer(const Json& entry) {
  std::vector<PreTokenizer> steps;
  for (const Json& step : steps_of(entry, "pretokenizers")) {
    const std::string type = step.at("type");
    if (type == "ByteLevel") {  // The words stay bytes here. The model knows how its vocabulary spells them.
      if (step.value("add_prefix_space", true)) steps.emplace_back(with_prefix_space);
      if (step.value("use_regex", true)) steps.push_back(split(Pattern(kGpt2Words), Behaviour::kIsolated));
    } else if (type == "Split") {
      const Json& pattern = step.at("pattern");
      steps.push_back(split(Pattern(pattern.front().get<std::string>(), pattern.contains("String")), behaviour_of(step),
                            step.value("invert", false)));
    } else if (type == "BertPreTokenizer") {
      steps.insert(steps.end(),
                   {split(Pattern(R"(\s+)"), Behaviour::kRemoved), split(Pattern(kPunctuation), Behaviour::kIsolated)});
    } else if (type == "WhitespaceSplit") {
      steps.push_back(split(Pattern(R"(\s+)"), Behaviour::kRemoved));
    } else if (type == "Whitespace") {
      steps.push_back(split(Pattern(text(R"({0}+|[^{0}\s]+)", kWordCharacter)), Behaviour::kRemoved, /*inverts=*/true));
    } else if (type == "Punctuation") {
      steps.push_back(split(Pattern(kPunctuation), behaviour_of(step)));
    } else if (type == "Digits") {
      steps.push_back(split(Pattern(R"(\p{N})"),
                            step.value("individual_digits", false) ? Behaviour::kIsolated : Behaviour::kContiguous));
    } else {
      fail("the pre-tokenizer {} is not supported", type);
    }
  }
  return [steps](Names words) {
    for (const PreTokenizer& step : steps) words = step(std::move(words));
    return words;
  };
}

}  // namespace rushlight::ops::tokenizer
