// com.microsoft's Tokenizer, which scikit-learn's text pipelines are exported with.
#include <algorithm>

#include "ops/families.h"
#include "ops/microsoft/expansion.h"
#include "ops/unicode.h"

namespace rushlight::ops {
namespace {

using Pieces = std::vector<std::string_view>;

// The matches of a pattern or, with `between`, what lies around them. Neither is ever empty.
void cut(std::string_view whole, const RE2& pattern, bool between, Pieces& pieces) {
  size_t done = 0;
  std::string_view match;
  for (size_t from = 0; from < whole.size() && pattern.Match(whole, from, whole.size(), RE2::UNANCHORED, &match, 1);) {
    const auto begin = static_cast<size_t>(match.data() - whole.data());
    from = begin + std::max<size_t>(match.size(), 1);
    if (match.empty()) continue;
    if (!between || begin > done) pieces.push_back(between ? whole.substr(done, begin - done) : match);
    done = from;
  }
  if (between && done < whole.size()) pieces.push_back(whole.substr(done));
}

Kernel tokenizer(const Node& node) {
  microsoft::check_input_count(node);
  const Names separators = node.attr<Names>("separators", {});
  const bool by_separators = !separators.empty() && separators != Names{""};
  std::vector<std::shared_ptr<const RE2>> patterns;
  const std::string expression = separators.empty() ? node.attr<std::string>("tokenexp") : ".";
  for (const std::string& pattern : by_separators ? separators : Names{expression == "." ? "(?s)." : expression})
    patterns.push_back(compile_pattern(pattern, true));
  return [=, marks = node.flag("mark"), least = node.attr<int64_t>("mincharnum"),
          padding = node.attr<std::string>("pad_value")](const Strings& x) {
    std::vector<Names> rows;
    for (const std::string& item : x.items) {
      decode_utf8(item);
      Pieces pieces{item};
      for (const auto& pattern : patterns) {
        for (const std::string_view piece : std::exchange(pieces, {})) cut(piece, *pattern, by_separators, pieces);
      }
      std::erase_if(pieces,
                    [&](std::string_view piece) { return least > 1 && std::ssize(decode_utf8(piece)) < least; });
      rows.emplace_back(pieces.begin(), pieces.end());
    }
    const bool has_tokens = !std::ranges::all_of(rows, &Names::empty);
    for (Names& row : rows) {
      if (!marks || !has_tokens) break;
      row.insert(row.begin(), "\x02");
      row.emplace_back("\x03");
    }
    return padded_rows(std::move(rows), x.shape, padding);
  };
}

}  // namespace

void add_microsoft_tokenizer_ops(Registry& ops) {
  ops.add(microsoft::kDomain + "Tokenizer", 1, tokenizer).depends_on(Dependence::kInputValues);
}

}  // namespace rushlight::ops
