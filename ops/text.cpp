// Operators on strings.
#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "ops/common.h"
#include "ops/families.h"
#include "ops/unicode.h"

namespace rushlight::ops {
namespace {

Strings string_concat(const Strings& a, const Strings& b) {
  const auto positions = [](const Strings& strings) {
    return at::arange(std::ssize(strings.items)).view(strings.shape);
  };
  const Tensors pairs = at::broadcast_tensors({positions(a), positions(b)});
  Strings result{.shape = pairs[0].sizes().vec()};
  const auto mean_size = [](const Strings& strings) {
    int64_t bytes = 0;
    for (const std::string& item : strings.items) bytes += std::ssize(item);
    return bytes / std::max<int64_t>(std::ssize(strings.items), 1);
  };
  element_count({pairs[0].numel(), int64_t{sizeof(std::string)} + mean_size(a) + mean_size(b)});
  std::ranges::transform(
      to_ints(pairs[0]), to_ints(pairs[1]), std::back_inserter(result.items),
      [&](int64_t i, int64_t j) { return a.items[static_cast<size_t>(i)] + b.items[static_cast<size_t>(j)]; });
  return result;
}

Kernel regex_full_match(const Node& node) {
  return [pattern = compile_pattern(node.attr<std::string>("pattern"))](const Strings& x) {
    Tensor matches = at::empty(x.shape, at::kBool);
    std::ranges::transform(x.items, matches.data_ptr<bool>(),
                           [&](const std::string& item) { return RE2::FullMatch(item, *pattern); });
    return matches;
  };
}

// Without a delimiter, runs of whitespace separate, and none is kept at either end.
Names split(std::string_view rest, const std::string& delimiter, int64_t most_splits) {
  constexpr std::string_view kBlanks = " \t\n\v\f\r";
  const bool on_blanks = delimiter.empty();
  if (on_blanks) rest = rest.substr(0, rest.find_last_not_of(kBlanks) + 1);
  Names parts;
  if (rest.empty()) return parts;
  while (true) {
    if (on_blanks) rest.remove_prefix(rest.find_first_not_of(kBlanks));
    const size_t end = on_blanks ? rest.find_first_of(kBlanks) : rest.find(delimiter);
    if (end == std::string_view::npos || std::ssize(parts) == most_splits) break;
    parts.emplace_back(rest.substr(0, end));
    rest.remove_prefix(end + delimiter.size());
  }
  parts.emplace_back(rest);
  return parts;
}

Kernel string_split(const Node& node) {
  return [delimiter = node.attr<std::string>("delimiter", ""),
          most = node.attr<int64_t>("maxsplit", -1)](const Strings& x) {
    std::vector<Names> rows;
    Ints counts;
    for (const std::string& item : x.items)
      counts.push_back(std::ssize(rows.emplace_back(split(item, delimiter, most))));
    return std::tuple(padded_rows(std::move(rows), x.shape, ""), int_tensor(counts).view(x.shape));
  };
}

// Case follows Unicode's simple mappings, whatever the locale.
Kernel string_normalizer(const Node& node) {
  const auto key = [sensitive = node.flag("is_case_sensitive")](const std::string& word) {
    return sensitive ? word : change_case(word, false);
  };
  std::unordered_set<std::string> stopwords;
  for (const std::string& word : node.attr<Names>("stopwords", {})) stopwords.insert(key(word));
  return [key, stopwords, action = node.choice("case_change_action", {"NONE", "LOWER", "UPPER"})](const Strings& x) {
    require(x.shape.size() == 1 || (x.shape.size() == 2 && x.shape[0] == 1), "the input must be [C] or [1, C]");
    Strings y{.shape = x.shape};
    for (const std::string& item : x.items) {
      if (stopwords.empty() || !stopwords.contains(key(item)))
        y.items.push_back(action == 0 ? item : change_case(item, action == 2));
    }
    if (y.items.empty()) y.items.emplace_back();
    y.shape.back() = std::ssize(y.items);
    return y;
  };
}

class TfIdfVectorizer {
 public:
  explicit TfIdfVectorizer(const Node& node)
      : shortest_(node.attr<int64_t>("min_gram_length")),
        longest_(node.attr<int64_t>("max_gram_length")),
        most_skips_(node.attr<int64_t>("max_skip_count")),
        counts_once_(node.choice("mode", {"TF", "IDF", "TFIDF"}) == 1),
        columns_(node.attr<Ints>("ngram_indexes")),
        weights_(node.attr<std::string>("mode") == "TF" ? Floats{} : node.attr<Floats>("weights", {})) {
    require(shortest_ > 0 && longest_ >= shortest_ && most_skips_ >= 0,
            "the gram lengths or the skip count are out of range");
    require(!columns_.empty() && std::ranges::min(columns_) >= 0, "ngram_indexes must list columns");
    require(weights_.empty() || weights_.size() == columns_.size(), "weights must be as long as ngram_indexes");
    Ints pool = node.attr<Ints>("pool_int64s", {});
    for (const std::string& word : node.attr<Names>("pool_strings", {}))
      pool.push_back(words_.emplace(word, words_.size()).first->second);
    Ints starts = node.attr<Ints>("ngram_counts");
    starts.push_back(std::ssize(pool));
    require(starts[0] >= 0 && std::ranges::is_sorted(starts), "ngram_counts must rise within the pool");
    size_t next = 0;
    for (size_t kind = 0; kind + 1 < starts.size(); ++kind) {
      const auto length = static_cast<int64_t>(kind) + 1;
      for (int64_t first = starts[kind]; first + length <= starts[kind + 1]; first += length) {
        require(next < columns_.size(), "the pool has more n-grams than ngram_indexes");
        grams_[Ints(pool.begin() + first, pool.begin() + first + length)] = next++;
      }
    }
    width_ = element_count({std::ranges::max(columns_)}) + 1;
  }

  Tensor operator()(const Value& x) const {
    const at::IntArrayRef shape = x.shape();
    require(shape.size() <= 2, "the input must have rank 1 or 2");
    const Ints tokens = x.is_strings() ? numbered(x.strings()) : to_ints(x.tensor());
    const int64_t rows = shape.size() == 2 ? shape[0] : 1;
    const Tensor y = at::zeros({rows, width_}, at::kFloat);
    for (int64_t row = 0; row < rows; ++row) {
      const size_t length = tokens.size() / static_cast<size_t>(rows);
      for (const auto& [gram, count] :
           count_grams(std::span(tokens).subspan(static_cast<size_t>(row) * length, length))) {
        y.data_ptr<float>()[row * width_ + columns_[gram]] +=
            (counts_once_ ? 1 : count) * (weights_.empty() ? 1 : weights_[gram]);
      }
    }
    return shape.size() == 2 ? y : y[0];
  }

 private:
  Ints numbered(const Strings& strings) const {
    Ints tokens;
    for (const std::string& word : strings.items) {
      const auto found = words_.find(word);
      tokens.push_back(found == words_.end() ? -1 : found->second);
    }
    return tokens;
  }

  std::map<size_t, float> count_grams(std::span<const int64_t> tokens) const {
    std::map<size_t, float> counts;
    Ints gram;
    for (size_t stride = 1; std::cmp_less_equal(stride - 1, most_skips_) && stride <= tokens.size(); ++stride) {
      // Skipping makes no new 1-grams.
      const int64_t shortest = stride == 1 ? shortest_ : std::max<int64_t>(shortest_, 2);
      for (size_t first = 0; first < tokens.size(); ++first) {
        gram.clear();
        for (size_t i = first; i < tokens.size() && std::ssize(gram) < longest_; i += stride) {
          gram.push_back(tokens[i]);
          if (const auto found = grams_.find(gram); found != grams_.end() && std::ssize(gram) >= shortest)
            ++counts[found->second];
        }
      }
    }
    return counts;
  }

  int64_t shortest_;
  int64_t longest_;
  int64_t most_skips_;
  bool counts_once_;
  Ints columns_;
  Floats weights_;
  int64_t width_ = 0;
  std::unordered_map<std::string, int64_t> words_;
  std::map<Ints, size_t> grams_;
};

}  // namespace

void add_text_ops(Registry& ops) {
  ops.add("RegexFullMatch", 20, regex_full_match);
  ops.add("StringConcat", 20, string_concat);
  ops.add("StringNormalizer", 10, string_normalizer).depends_on(Dependence::kInputValues);
  ops.add("StringSplit", 20, string_split).depends_on(Dependence::kInputValues);
  ops.add("TfIdfVectorizer", 9, [](const Node& node) -> Kernel { return TfIdfVectorizer(node); })
      .runs_on(Placement::kHost);
}

}  // namespace rushlight::ops
