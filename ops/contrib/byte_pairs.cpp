#include "ops/contrib/byte_pairs.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "ops/unicode.h"

namespace rushlight::ops::contrib {
namespace {

// GPT-2 spells bytes as visible characters: those that are one already keep it, and the others follow from U+0100.
std::array<char32_t, 256> byte_alphabet() {
  std::array<char32_t, 256> alphabet{};
  char32_t next = 0x100;
  for (char32_t byte = 0; byte < alphabet.size(); ++byte)
    alphabet[byte] = (byte > 32 && byte < 127) || (byte > 160 && byte != 173) ? byte : next++;
  return alphabet;
}

uint64_t pair_key(int32_t left, int32_t right) {
  return uint64_t{static_cast<uint32_t>(left)} << 32 | static_cast<uint32_t>(right);
}

}  // namespace

BytePairs::BytePairs(std::string_view vocabulary_json, std::string_view merges, const std::string& unknown,
                     const std::string& word_end, bool takes_whole_words) {
  const auto vocabulary = nlohmann::json::parse(vocabulary_json, nullptr, false);
  require(vocabulary.is_object() && !vocabulary.empty(), "attribute 'vocab' must be a JSON object from tokens to ids");
  for (const auto& [token, id] : vocabulary.items()) {
    require(id.is_number_unsigned() && id < INT32_MAX, "the id of '{}' in 'vocab' is not valid", token);
    ids_[token] = id.get<int32_t>();
  }
  const auto unknown_id = unknown.empty() ? kDropped : static_cast<int32_t>(ensure(unknown));
  const auto id_of = [&](const std::string& token) {
    const auto found = ids_.find(token);
    return found == ids_.end() ? unknown_id : found->second;
  };

  std::unordered_map<char32_t, char> byte_of;
  for (size_t byte = 0; const char32_t character : byte_alphabet()) {
    std::string spelled;
    append_utf8(spelled, character);
    byte_ids_[byte] = id_of(spelled);
    last_byte_ids_[byte] = id_of(spelled + word_end);
    byte_of[character] = static_cast<char>(byte++);
  }
  for (const auto& [token, id] : ids_) {
    if (!takes_whole_words || !token.ends_with(word_end)) continue;
    const std::u32string characters = decode_utf8(std::string_view(token).substr(0, token.size() - word_end.size()));
    if (!std::ranges::all_of(characters, [&](char32_t character) { return byte_of.contains(character); })) continue;
    std::string bytes;
    for (const char32_t character : characters) bytes += byte_of[character];
    words_[bytes] = id;
  }

  for (uint32_t rank = 0; const std::string_view line : split(merges, "\r\n")) {
    if (rank == 0 && line.starts_with('#')) continue;
    const size_t space = line.find(' ');
    require(space != std::string_view::npos, "the line '{}' of 'merges' is not a pair", line);
    const std::string left(line.substr(0, space));
    const std::string right(line.substr(space + 1));
    require(id_of(left + right) != kDropped, "the vocabulary lacks what the merge '{}' gives", line);
    merges_[pair_key(id_of(left), id_of(right))] = {rank++, id_of(left + right)};
  }
  require(!merges.empty(), "attribute 'merges' is empty");
}

int64_t BytePairs::ensure(const std::string& token) { return ids_.emplace(token, ids_.size()).first->second; }

const BytePairs::Merge* BytePairs::find_merge(int32_t left, int32_t right) const {
  const auto found = merges_.find(pair_key(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

void BytePairs::encode(std::string_view word, int64_t offset, std::vector<Token>& tokens) const {
  require(word.size() < INT32_MAX, "a word is longer than 2 GB");
  if (const auto whole = words_.find(word); whole != words_.end()) {
    tokens.push_back({whole->second, offset, offset + std::ssize(word)});
    return;
  }
  // A list of symbols, each at the position of its first byte, and a heap of the merges between neighbours.
  struct Symbol {
    int32_t id, previous, next;
    const Merge* merge;  // With the next one.
  };
  thread_local std::vector<Symbol> symbols;
  thread_local std::vector<std::pair<uint32_t, int32_t>> heap;
  symbols.clear();
  heap.clear();
  int32_t size = 0;
  for (const char& byte : word) {
    const int32_t id = (&byte == &word.back() ? last_byte_ids_ : byte_ids_)[static_cast<uint8_t>(byte)];
    if (id == kDropped) continue;
    symbols.push_back({id, size - 1, size + 1});
    ++size;
  }
  Symbol* at = symbols.data();
  const auto consider = [&](int32_t left) {
    at[left].merge = at[left].next < size ? find_merge(at[left].id, at[at[left].next].id) : nullptr;
    if (!at[left].merge) return;
    heap.emplace_back(at[left].merge->rank, left);
    std::ranges::push_heap(heap, std::greater{});
  };
  for (int32_t i = 0; i < size; ++i) consider(i);
  while (!heap.empty()) {
    std::ranges::pop_heap(heap, std::greater{});
    const auto [rank, left] = heap.back();
    heap.pop_back();
    if (!at[left].merge || at[left].merge->rank != rank) continue;  // One of the two has been merged since.
    Symbol& right = at[at[left].next];
    right.merge = nullptr;
    at[left].id = at[left].merge->id;
    at[left].next = right.next;
    if (right.next < size) at[right.next].previous = left;
    consider(left);
    if (at[left].previous >= 0) consider(at[left].previous);
  }
  for (int32_t i = 0; i < size; i = at[i].next) tokens.push_back({at[i].id, offset + i, offset + at[i].next});
}

}  // namespace rushlight::ops::contrib
