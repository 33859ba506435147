// ai.onnx.contrib: tables between strings and integers.
#include <algorithm>
#include <map>
#include <unordered_set>

#include "ops/contrib/common.h"
#include "ops/families.h"
#include "ops/unicode.h"

namespace rushlight::ops {
namespace {

using namespace contrib;

Ints parse_vector(std::string_view field) {
  Ints vector;
  for (const std::string_view number : split(field, " ")) vector.push_back(parse_integer(number));
  return vector;
}

// Lines of two fields with a tab between them.
std::vector<std::pair<std::string_view, std::string_view>> parse_pairs(std::string_view table) {
  std::vector<std::pair<std::string_view, std::string_view>> pairs;
  for (const std::string_view line : split(table, "\n")) {
    const auto fields = split(line, "\t");
    require(fields.size() == 2, "the line '{}' of a table is not two fields with a tab between them", line);
    pairs.emplace_back(fields[0], fields[1]);
  }
  return pairs;
}

std::vector<std::pair<std::string, Ints>> parse_vectors(const Node& node) {
  std::vector<std::pair<std::string, Ints>> entries;
  for (const auto& [word, numbers] : parse_pairs(node.attr<std::string>("map"))) {
    entries.emplace_back(word, parse_vector(numbers));
    require(entries.back().second.size() == entries[0].second.size(),
            "the vector of '{}' differs in length from the first", word);
  }
  require(!entries.empty() && !entries[0].second.empty(), "attribute 'map' is empty");
  return entries;
}

Kernel string_to_vector(const Node& node) {
  TextMap<Ints> vectors;
  for (auto& [word, vector] : parse_vectors(node)) vectors[word] = std::move(vector);
  const Ints unknown = parse_vector(node.attr<std::string>("unk"));
  require(unknown.size() == vectors.begin()->second.size(), "attribute 'unk' must have {} integers",
          vectors.begin()->second.size());
  return [vectors, unknown](const Strings& x) {
    Ints all;
    for (const std::string& item : x.items) {
      const auto found = vectors.find(item);
      std::ranges::copy(found == vectors.end() ? unknown : found->second, std::back_inserter(all));
    }
    Ints shape = x.shape;
    shape.push_back(std::ssize(unknown));
    return int_tensor(all).view(shape);
  };
}

Kernel vector_to_string(const Node& node) {
  std::map<Ints, std::string> words;
  for (auto& [word, vector] : parse_vectors(node)) words[vector] = std::move(word);
  return
      [words, width = std::ssize(words.begin()->first), unknown = node.attr<std::string>("unk", "")](const Tensor& x) {
        Strings y{.shape = x.sizes().vec()};
        if (width != 1 || x.dim() > 1) {
          require(x.dim() > 0 && x.size(-1) == width, "the last axis must have size {}", width);
          y.shape.pop_back();
        }
        const Ints all = to_ints(x);
        for (auto first = all.begin(); first != all.end(); first += width) {
          const auto found = words.find({first, first + width});
          y.items.push_back(found == words.end() ? unknown : found->second);
        }
        return y;
      };
}

class BpeDecoder {
 public:
  explicit BpeDecoder(const Node& node)
      : unknown_(node.attr<std::string>("unk_token", "<|endoftext|>")),
        skips_(node.flag("skip_special_tokens")),
        spaces_(node.flag("whitespace_token")) {
    std::unordered_map<char32_t, char> bytes;
    for (const auto& [character, byte] : parse_pairs(node.attr<std::string>("byte_decoder"))) {
      bytes[static_cast<char32_t>(parse_integer(character))] = static_cast<char>(parse_integer(byte));
    }
    for (const std::string_view token : split(node.attr<std::string>("id_vocab"), "\n", true)) {
      texts_.push_back(bytes.contains(kSentencePieceSpace) ? spell_sentence_piece(token) : spell(token, bytes));
    }
    require(!texts_.empty() && !bytes.empty(), "attributes 'id_vocab' and 'byte_decoder' cannot be empty");
    const auto added = node.attr<std::string>("added_tokens", "");
    for (const auto& [id, token] : parse_pairs(added)) added_[parse_integer(id)] = token;
    const auto special = node.attr<std::string>("all_special_ids", "");
    for (const std::string_view id : split(special, "\n")) special_.insert(parse_integer(id));
  }

  Strings operator()(const Tensor& x) const {
    require(x.dim() > 0, "the input must have rank 1 or more");
    Strings y{.shape = x.dim() == 1 ? Ints{1} : x.sizes().slice(0, x.sizes().size() - 1).vec()};
    const Ints ids = to_ints(x);
    for (int64_t row = 0; row < element_count(y.shape); ++row)
      y.items.push_back(decode({ids.data() + row * x.size(-1), static_cast<size_t>(x.size(-1))}));
    return y;
  }

 private:
  static constexpr char32_t kSentencePieceSpace = 0x2581;

  std::string spell(std::string_view token, const std::unordered_map<char32_t, char>& bytes) const {
    std::string spelled;
    for (const char32_t character : decode_utf8(token)) {
      const auto found = bytes.find(character);
      if (found != bytes.end() || character < 256) {
        spelled += found != bytes.end() ? found->second : static_cast<char>(character);
      } else if (!skips_) {
        return unknown_;
      }
    }
    return spelled;
  }

  static std::string spell_sentence_piece(std::string_view token) {
    static const RE2 kByte("<0x([0-9A-Fa-f]{2})>");
    if (int byte = 0; RE2::FullMatch(token, kByte, RE2::Hex(&byte))) return {static_cast<char>(byte)};
    std::string spelled;
    for (const char32_t character : decode_utf8(token))
      append_utf8(spelled, character == kSentencePieceSpace ? U' ' : character);
    return spelled;
  }

  std::string decode(std::span<const int64_t> ids) const {
    std::string decoded;
    for (size_t i = 0; i < ids.size(); ++i) {
      const bool is_special = special_.contains(ids[i]);
      const auto added = added_.find(ids[i]);
      const bool is_known = ids[i] >= 0 && ids[i] < std::ssize(texts_);
      if (skips_ && (is_special || (added == added_.end() && !is_known))) continue;
      if (spaces_ && is_special && i > 0 && !special_.contains(ids[i - 1])) decoded += ' ';
      decoded += added != added_.end() ? added->second : (is_known ? texts_[static_cast<size_t>(ids[i])] : unknown_);
      if (spaces_ && is_special && i + 1 < ids.size()) decoded += ' ';
    }
    return decoded;
  }

  std::string unknown_;
  bool skips_;
  bool spaces_;
  Names texts_;
  std::unordered_map<int64_t, std::string> added_;
  std::unordered_set<int64_t> special_;
};

}  // namespace

void add_contrib_lookup_ops(Registry& ops) {
  add(ops, "BpeDecoder", [](const Node& node) -> Kernel { return BpeDecoder(node); });
  add(ops, "StringToVector", string_to_vector);
  add(ops, "VectorToString", vector_to_string);
}

}  // namespace rushlight::ops
