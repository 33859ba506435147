// ai.onnx.contrib: BertTokenizer and HfBertTokenizer. Their classes of characters are short fixed tables, not
// Unicode's.
#include <utf8proc.h>

#include <algorithm>

#include "ops/contrib/common.h"
#include "ops/families.h"
#include "ops/unicode.h"

namespace rushlight::ops {
namespace {

using namespace contrib;

constexpr size_t kLongestWord = 100;

bool is_in(char32_t character, std::initializer_list<std::pair<char32_t, char32_t>> ranges) {
  return std::ranges::any_of(ranges,
                             [&](const auto& range) { return character >= range.first && character <= range.second; });
}

bool is_capital(char32_t c) {
  return is_in(
      c, {{'A', 'Z'}, {0xC0, 0xD6}, {0xD8, 0xDE}, {0x399, 0x39D}, {0x39F, 0x3A0}, {0x410, 0x42F}, {0x1F08, 0x1F68}});
}
bool is_chinese(char32_t c) {
  return is_in(c, {{0x3400, 0x4DBF},
                   {0x4E00, 0x9FFF},
                   {0xF900, 0xFAFF},
                   {0x20000, 0x2A6DF},
                   {0x2A700, 0x2CEAF},
                   {0x2F800, 0x2FA1F}});
}
bool is_punctuation(char32_t c) {
  return is_in(
      c, {{'!', '/'},       {':', '@'},       {'[', '`'},       {'{', '~'},       {0xA1, 0xA1},     {0xA7, 0xA7},
          {0xAB, 0xAB},     {0xB6, 0xB7},     {0xBB, 0xBB},     {0xBF, 0xBF},     {0x37E, 0x37E},   {0x387, 0x387},
          {0x2010, 0x2027}, {0x2030, 0x2043}, {0x2045, 0x2051}, {0x2053, 0x205E}, {0x3001, 0x3003}, {0x3008, 0x3011},
          {0x3014, 0x301F}, {0x3030, 0x3030}, {0x303D, 0x303D}});
}
bool is_blank(char32_t c) {
  return is_in(c, {{9, 0xA},
                   {0xD, 0xD},
                   {' ', ' '},
                   {0xA0, 0xA0},
                   {0x2000, 0x200A},
                   {0x202F, 0x202F},
                   {0x205F, 0x205F},
                   {0x3000, 0x3000}});
}
bool is_invisible(char32_t c) {
  return is_in(c, {{0, 0x1F}, {0x80, 0x9F}, {0xAD, 0xAD}, {0x200B, 0x200F}, {0x202A, 0x202E}, {0x2060, 0x206E}});
}

char32_t without_accent(char32_t character) {
  if (!is_in(character, {{0xC0, 0xFF}})) return character;
  std::array<utf8proc_int32_t, 4> parts{};
  utf8proc_decompose_char(static_cast<utf8proc_int32_t>(character), parts.data(), parts.size(), UTF8PROC_DECOMPOSE,
                          nullptr);
  return static_cast<char32_t>(parts[0]);
}

// One entry of the vocabulary that a text was cut into.
struct Piece {
  int64_t id;
  std::string_view spelling;
};

class WordPieces {
 public:
  explicit WordPieces(const Node& node)
      : lowers_(option(node, "do_lower_case", 1)),
        splits_(option(node, "do_basic_tokenize", 1)),
        splits_chinese_(option(node, "tokenize_chinese_chars", 1)),
        strips_accents_(option(node, "strip_accents", 0)),
        suffix_(node.attr<std::string>("suffix_indicator", "##")) {
    for (int64_t id = 0; const std::string_view token : split(node.attr<std::string>("vocab_file"), "\r\n")) {
      ids_[std::string(token)] = id++;
      longest_ = std::max(longest_, token.size());
    }
    const auto special = [&](const char* key, const char* fallback) {
      const auto found = ids_.find(node.attr<std::string>(key, fallback));
      require(found != ids_.end(), "'vocab_file' lacks the token that '{}' names", key);
      return Piece{found->second, found->first};
    };
    unknown_ = special("unk_token", "[UNK]");
    start = special("cls_token", "[CLS]").id;
    separator = special("sep_token", "[SEP]").id;
    special("pad_token", "[PAD]");
    special("mask_token", "[MASK]");
  }
  WordPieces(const WordPieces&) = delete;  // The pieces point into the vocabulary.
  WordPieces& operator=(const WordPieces&) = delete;

  std::vector<Piece> operator()(const std::string& given) const {
    std::vector<Piece> pieces;
    std::string word;
    size_t characters = 0;
    const auto end_word = [&] {
      if (characters > kLongestWord) pieces.push_back(unknown_);
      if (characters <= kLongestWord) cut(word, pieces);
      word.clear();
      characters = 0;
    };
    for (char32_t c : decode_utf8(given)) {
      if (splits_ && strips_accents_) {
        if (is_in(c, {{0x300, 0x36F}})) continue;
        c = without_accent(c);
      }
      if (splits_ && lowers_ && is_capital(c)) c += 0x20;
      const bool is_plain = (c >= 'a' && c <= 'z') || !splits_;
      const bool stands_alone = !is_plain && (is_punctuation(c) || (splits_chinese_ && is_chinese(c)));
      const bool ends_word = splits_ ? !is_plain && is_blank(c) : c == ' ' && characters > 0;
      if (stands_alone || ends_word) end_word();
      if (ends_word || (!is_plain && is_invisible(c))) continue;
      append_utf8(word, c);
      ++characters;
      if (stands_alone) end_word();
    }
    end_word();
    return pieces;
  }

  int64_t start = 0;
  int64_t separator = 0;

 private:
  static bool option(const Node& node, std::string_view key, int64_t fallback) {
    return node.attr<int64_t>(key, fallback) == 1;
  }

  // The longest entry from the left, again and again. Where none fits, one unknown piece stands for the rest.
  void cut(std::string_view word, std::vector<Piece>& pieces) const {
    std::string candidate;
    while (!word.empty()) {
      const size_t prefix = candidate.size();
      candidate += word.substr(0, longest_);
      auto found = ids_.end();
      for (; candidate.size() > prefix; candidate.pop_back()) {
        const size_t length = candidate.size() - prefix;
        const bool splits_a_character = length < word.size() && (word[length] & 0xC0) == 0x80;
        if (!splits_a_character) found = ids_.find(candidate);
        if (found != ids_.end()) break;
      }
      pieces.push_back(found == ids_.end() ? unknown_ : Piece{found->second, found->first});
      if (found == ids_.end()) return;
      word.remove_prefix(candidate.size() - prefix);
      candidate = suffix_;
    }
  }

  bool lowers_;
  bool splits_;
  bool splits_chinese_;
  bool strips_accents_;
  std::string suffix_;
  TextMap<int64_t> ids_;
  size_t longest_ = 0;
  Piece unknown_{};
};

// Where each piece would lie if the words had one space between them.
void guess_offsets(const std::vector<Piece>& pieces, Ints& offsets) {
  for (int64_t end = 0; const Piece& piece : pieces) {
    const std::string_view bare =
        piece.spelling.substr(std::min(piece.spelling.find_first_not_of('#'), piece.spelling.size()));
    const int64_t begin = end + (&piece != pieces.data() && !piece.spelling.starts_with('#') ? 1 : 0);
    end = begin + (piece.spelling == "[UNK]" ? 1 : std::ssize(bare));
    offsets.insert(offsets.end(), {begin, end});
  }
  offsets.insert(offsets.end(), {0, 0});
}

Kernel bert_tokenizer(const Node& node) {
  return [pieces_of = std::make_shared<const WordPieces>(node), for_pairs = node.op_type == "HfBertTokenizer",
          most = node.attr<int64_t>("max_length", -1), wants_offsets = node.has_output(3)](const Strings& x) {
    require(x.items.size() == 2 || (x.items.size() == 1 && !for_pairs), "it takes {} strings, not {}",
            for_pairs ? "two" : "one or two", x.items.size());
    Ints ids{pieces_of->start};
    Ints types;
    Ints offsets{0, 0};
    for (size_t i = 0; i < x.items.size(); ++i) {
      std::vector<Piece> pieces = (*pieces_of)(x.items[i]);
      if (x.items.size() == 1 && most > 2) pieces.resize(std::min(pieces.size(), static_cast<size_t>(most - 2)));
      std::ranges::transform(pieces, std::back_inserter(ids), &Piece::id);
      ids.push_back(pieces_of->separator);
      types.resize(ids.size(), static_cast<int64_t>(i));
      if (wants_offsets) guess_offsets(pieces, offsets);
    }
    const Tensor mask = int_tensor(Ints(ids.size(), 1));
    const Tensor spans = wants_offsets ? int_tensor(offsets).view({-1, 2}) : Tensor{};
    if (for_pairs)
      return std::tuple(int_tensor(ids).unsqueeze(0), mask.unsqueeze(0), int_tensor(types).unsqueeze(0), spans);
    return std::tuple(int_tensor(ids), int_tensor(types), mask, spans);
  };
}

}  // namespace

void add_contrib_bert_ops(Registry& ops) {
  for (const char* name : {"BertTokenizer", "HfBertTokenizer"}) add(ops, name, bert_tokenizer);
}

}  // namespace rushlight::ops
