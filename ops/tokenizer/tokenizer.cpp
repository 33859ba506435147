#include "ops/tokenizer/tokenizer.h"

#include <ATen/Parallel.h>

#include <algorithm>

#include "ops/contrib/byte_pairs.h"
#include "ops/families.h"
#include "ops/tokenizer/added_tokens.h"
#include "ops/unicode.h"

namespace rushlight::ops {
namespace tokenizer {
namespace {

// Appends the ids of one word.
using Model = std::function<void(std::string_view word, Ints& ids)>;

bool is_set(const Json& entry, const char* key) {
  const Json value = entry.value(key, Json());
  if (value.is_string()) return !value.get<std::string>().empty();
  return !value.is_null() && value != false && value != 0;
}

Model byte_pairs(const Node& node, const Json& entry) {
  for (const char* key : {"dropout", "continuing_subword_prefix", "byte_fallback"})
    require(!is_set(entry, key), "BPE with {} is not supported", key);
  const auto text_of = [&](const char* key) { return is_set(entry, key) ? entry[key].get<std::string>() : ""; };
  const auto pairs = std::make_shared<const contrib::BytePairs>(
      node.attr<std::string>("vocab"), node.attr<std::string>("merges"), text_of("unk_token"),
      text_of("end_of_word_suffix"), entry.value("ignore_merges", false));
  require(!is_set(entry, "fuse_unk") || !is_set(entry, "unk_token"), "BPE with fuse_unk is not supported");
  return [pairs](std::string_view word, Ints& ids) {
    std::vector<contrib::Token> tokens;
    pairs->encode(word, 0, tokens);
    std::ranges::transform(tokens, std::back_inserter(ids), &contrib::Token::id);
  };
}

// The longest entry from the left, again and again. A word that cannot be cut so is one unknown token.
class WordPieces {
 public:
  WordPieces(const Node& node, const Json& entry)
      : prefix_(entry.value("continuing_subword_prefix", "##")),
        longest_word_(entry.value("max_input_chars_per_word", size_t{100})) {
    for (const Json vocabulary = Json::parse(node.attr<std::string>("vocab")); const auto& item : vocabulary.items())
      ids_[item.key()] = item.value();
    const auto unknown = ids_.find(entry.value("unk_token", "[UNK]"));
    require(unknown != ids_.end(), "the vocabulary lacks its unk_token");
    unknown_ = unknown->second;
  }

  void operator()(std::string_view word, Ints& ids) const {
    const size_t before = ids.size();
    if (decode_utf8(word).size() <= longest_word_ && cut(word, ids)) return;
    ids.resize(before);
    ids.push_back(unknown_);
  }

 private:
  // Part of a character is never an entry, since those are valid UTF-8.
  bool cut(std::string_view word, Ints& ids) const {
    for (std::string_view prefix; !word.empty(); prefix = prefix_) {
      std::string candidate = std::string(prefix).append(word);
      while (candidate.size() > prefix.size() && !ids_.contains(candidate)) candidate.pop_back();
      if (candidate.size() == prefix.size()) return false;
      ids.push_back(ids_.at(candidate));
      word.remove_prefix(candidate.size() - prefix.size());
    }
    return true;
  }

  std::string prefix_;
  size_t longest_word_;
  contrib::TextMap<int64_t> ids_;
  int64_t unknown_ = 0;
};

Model make_model(const Node& node, const Json& rules) {
  const Json& entry = rules.at("model");
  const std::string type = entry.at("type");
  require(type == "BPE" || type == "WordPiece", "the model {} is not supported", type);
  const std::vector<Json> splits = steps_of(rules.value("pre_tokenizer", Json()), "pretokenizers");
  const auto is_byte_level = [](const Json& step) { return step.at("type") == "ByteLevel"; };
  const auto after_bytes = splits.end() - std::ranges::find_if(splits, is_byte_level);
  require(after_bytes == (type == "BPE" ? 1 : 0),
          "ByteLevel must be the last pre-tokenizer of BPE, and none of WordPiece");
  return type == "BPE" ? byte_pairs(node, entry) : WordPieces(node, entry);
}

// The ids that the post-processor puts around a single text.
struct Markers {
  Ints before;
  Ints after;

  explicit Markers(const Json& entry) {
    int adding = 0;
    for (const Json& step : steps_of(entry, "processors")) {
      const std::string type = step.at("type");
      if (type == "ByteLevel") continue;  // It changes only offsets.
      require(++adding == 1, "several post-processors that add tokens are not supported");
      if (type == "TemplateProcessing") {
        read_template(step);
        continue;
      }
      require(type == "BertProcessing" || type == "RobertaProcessing", "the post-processor {} is not supported", type);
      before.push_back(step.at("cls").at(1));
      after.push_back(step.at("sep").at(1));
    }
  }

  void read_template(const Json& step) {
    int texts = 0;
    for (const Json& piece : step.at("single")) {
      require(piece.front().value("type_id", 0) == 0, "a template with a type_id other than 0 is not supported");
      if (piece.contains("Sequence")) {
        ++texts;
        continue;
      }
      const Ints ids = step.at("special_tokens").at(piece.front().at("id").get<std::string>()).at("ids");
      std::ranges::copy(ids, std::back_inserter(texts == 0 ? before : after));
    }
    require(texts == 1, "a template that does not hold the text once is not supported");
  }
};

class Tokenizer {
 public:
  Tokenizer(const Node& node, const Json& rules)
      : normalize_(make_normalizer(rules.value("normalizer", Json()))),
        split_(make_pre_tokenizer(rules.value("pre_tokenizer", Json()))),
        model_(make_model(node, rules)),
        raw_tokens_(rules.value("added_tokens", Json()), nullptr),
        normalized_tokens_(rules.value("added_tokens", Json()), &normalize_),
        markers_(rules.value("post_processor", Json())),
        padding_(rules.value("/padding/pad_id"_json_pointer, int64_t{0})) {}

  std::tuple<Tensor, Tensor> operator()(const Strings& x) const {
    constexpr int64_t kTextsWorthAThread = 16;
    std::vector<Ints> rows(x.items.size());
    at::parallel_for(0, std::ssize(rows), kTextsWorthAThread, [&](int64_t begin, int64_t end) {
      for (auto i = static_cast<size_t>(begin); std::cmp_less(i, end); ++i) rows[i] = encode(x.items[i]);
    });
    int64_t length = 0;
    for (const Ints& row : rows) length = std::max(length, std::ssize(row));
    Ints shape = x.shape;
    shape.push_back(length);
    const Tensor ids = at::full(shape, padding_, at::kLong);
    const Tensor mask = at::zeros(shape, at::kLong);
    for (int64_t first = 0; const Ints& row : rows) {
      std::ranges::copy(row, ids.data_ptr<int64_t>() + first);
      std::fill_n(mask.data_ptr<int64_t>() + first, row.size(), 1);
      first += length;
    }
    return {ids, mask};
  }

 private:
  Ints encode(const std::string& given) const {
    decode_utf8(given);  // It refuses invalid text, which the steps below cannot take.
    Ints ids = markers_.before;
    raw_tokens_.split(given, ids, [&](std::string_view raw) {
      normalized_tokens_.split(normalize_(std::string(raw)), ids, [&](std::string_view normalized) {
        for (const std::string& word : split_({std::string(normalized)})) model_(word, ids);
      });
    });
    ids.insert(ids.end(), markers_.after.begin(), markers_.after.end());
    return ids;
  }

  Normalizer normalize_;
  PreTokenizer split_;
  Model model_;
  AddedTokens raw_tokens_;
  AddedTokens normalized_tokens_;
  Markers markers_;
  int64_t padding_;
};

}  // namespace

Kernel hugging_face_tokenizer(const Node& node) {
  // Copying JSON recurses, so a file must not choose how deep it is.
  const auto limit_depth = [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    constexpr int kDeepest = 32;
    require(depth <= kDeepest, "'rules' nests more than {} deep", kDeepest);
    return true;
  };
  return Tokenizer(node, Json::parse(node.attr<std::string>("rules"), limit_depth));
}

}  // namespace tokenizer

void add_tokenizer_ops(Registry& ops) {
  ops.add("ai.rushlight:Tokenizer", 1, tokenizer::hugging_face_tokenizer)
      .depends_on(Dependence::kInputValues)
      .runs_on(Placement::kHost)
      .attributes = {"merges", "rules", "vocab"};
}

}  // namespace rushlight::ops
