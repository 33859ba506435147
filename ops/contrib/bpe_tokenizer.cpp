// ai.onnx.contrib: GPT2Tokenizer, and its variants for RoBERTa and CLIP.
#include <ATen/Parallel.h>
#include <utf8proc.h>

#include <algorithm>

#include "ops/contrib/byte_pairs.h"
#include "ops/families.h"
#include "ops/tokenizer/tokenizer.h"
#include "ops/unicode.h"

namespace rushlight::ops {
namespace {

using namespace contrib;

enum class Kind : uint8_t { kLetter, kNumber, kBlank, kOther };

Kind kind_of(char32_t character) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(character));
  if (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO) return Kind::kLetter;
  if (category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO) return Kind::kNumber;
  const bool is_blank =
      (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP) || (character >= 0x9 && character <= 0xD);
  return is_blank ? Kind::kBlank : Kind::kOther;
}

size_t utf8_size(char32_t character) { return 1 + (character >= 0x80) + (character >= 0x800) + (character >= 0x10000); }

// How many characters the first word has.
size_t word_length(std::u32string_view rest) {
  for (const std::u32string_view ending : {U"'s", U"'t", U"'m", U"'d", U"'re", U"'ve", U"'ll"}) {
    if (rest[0] == U'\'' && rest.starts_with(ending)) return ending.size();
  }
  const size_t first = rest[0] == U' ' && rest.size() > 1 && kind_of(rest[1]) != Kind::kBlank ? 1 : 0;
  const Kind kind = kind_of(rest[first]);
  size_t length = first + 1;
  while (length < rest.size() && kind_of(rest[length]) == kind) ++length;
  // The last of several blanks goes with the word after them.
  return kind == Kind::kBlank && length > 1 && length < rest.size() ? length - 1 : length;
}

// In lower case, with the first of each run of blanks, but none at either end and no line break.
std::string cleaned_for_clip(std::string_view given) {
  const auto is_blank = [](char32_t c) { return kind_of(c) == Kind::kBlank || (c >= 0x1C && c <= 0x1F) || c == 0x85; };
  std::string cleaned;
  char32_t pending = 0;
  for (const char32_t character : decode_utf8(given)) {
    if (is_blank(character)) {
      if (pending == 0) pending = character;
      continue;
    }
    if (pending != 0 && pending != U'\n' && pending != U'\r' && !cleaned.empty()) append_utf8(cleaned, pending);
    pending = 0;
    append_utf8(cleaned, character);
  }
  return change_case(cleaned, false);
}

class BpeTokenizer {
 public:
  explicit BpeTokenizer(const Node& node)
      : is_clip_(node.op_type == "CLIPTokenizer"),
        length_(node.attr<int64_t>("padding_length", -1)),
        wants_offsets_(node.has_output(2)),
        pairs_(std::make_shared<BytePairs>(node.attr<std::string>("vocab"), node.attr<std::string>("merges"),
                                           node.op_type == "RobertaTokenizer" ? "<unk>" : kEndOfText,
                                           is_clip_ ? "</w>" : "")) {
    require(length_ == -1 || length_ > 0, "padding_length must be -1 or positive");
    const auto special = [&](const std::string& token) {
      return marked_.emplace_back(token, pairs_->ensure(token)).second;
    };
    const auto model = node.attr<std::string>("model_name", "GPT2");
    if (node.op_type == "RobertaTokenizer") {
      special("<unk>");
      wrapping_ = {special("<s>"), special("</s>")};
      padding_ = special("<pad>");
    } else if (is_clip_) {
      wrapping_ = {special("<|startoftext|>"), padding_ = special(kEndOfText)};
    } else if (const int64_t marker = special(kEndOfText); model != "GPT2" && model != "CodeGen") {
      require(model != "CLIP" && model != "Llama", "model_name '{}' is not supported", model);
      wrapping_ = {marker, marker};
    }
    const auto added = node.attr<std::string>("added_token", "");
    for (const std::string_view line : split(added, "\r\n")) {
      const size_t sign = line.rfind('=');
      require(sign != std::string_view::npos && sign > 0, "the line '{}' of 'added_token' is not text=id", line);
      marked_.emplace(marked_.begin(), line.substr(0, sign), parse_integer(line.substr(sign + 1)));
    }
    std::ranges::stable_sort(marked_, std::greater{}, [](const auto& entry) { return entry.first.size(); });
    for (const auto& entry : marked_) starts_marked_[static_cast<uint8_t>(entry.first[0])] = true;
  }

  std::tuple<Tensor, Tensor, Tensor> operator()(const Strings& x, std::optional<int64_t> adds_markers) const {
    std::vector<std::vector<Token>> rows(x.items.size());
    at::parallel_for(0, std::ssize(rows), 16, [&](int64_t begin, int64_t end) {
      for (auto i = static_cast<size_t>(begin); std::cmp_less(i, end); ++i)
        rows[i] = tokenize(x.items[i], adds_markers.value_or(1) != 0);
    });
    int64_t length = std::max<int64_t>(length_, 0);
    for (const auto& row : rows) length = std::max(length, std::ssize(row));
    Ints shape = x.shape;
    shape.push_back(length);
    const Tensor ids = at::full(shape, padding_, at::kLong);
    const Tensor mask = at::zeros(shape, at::kLong);
    shape.push_back(2);
    const Tensor offsets = wants_offsets_ ? at::zeros(shape, at::kLong) : Tensor{};
    for (int64_t first = 0; const auto& row : rows) {
      std::ranges::transform(row, ids.data_ptr<int64_t>() + first, &Token::id);
      std::fill_n(mask.data_ptr<int64_t>() + first, row.size(), 1);
      for (int64_t i = first; wants_offsets_ && i < first + std::ssize(row); ++i) {
        offsets.data_ptr<int64_t>()[2 * i] = row[static_cast<size_t>(i - first)].begin;
        offsets.data_ptr<int64_t>()[2 * i + 1] = row[static_cast<size_t>(i - first)].end;
      }
      first += length;
    }
    return {ids, mask, offsets};
  }

 private:
  static constexpr const char* kEndOfText = "<|endoftext|>";

  std::vector<Token> tokenize(const std::string& given, bool adds_markers) const {
    const std::string lowered = is_clip_ ? cleaned_for_clip(given) : "";
    const std::string_view whole = is_clip_ ? lowered : given;
    const bool wraps = wrapping_ && adds_markers;
    std::vector<Token> tokens;
    if (wraps) tokens.push_back({wrapping_->first, 0, 0});
    size_t done = 0;
    for (size_t at = 0; at < whole.size(); ++at) {
      if (at < done || !starts_marked_[static_cast<uint8_t>(whole[at])]) continue;
      const auto found =
          std::ranges::find_if(marked_, [&](const auto& entry) { return whole.substr(at).starts_with(entry.first); });
      if (found == marked_.end()) continue;
      encode_words(whole.substr(done, at - done), static_cast<int64_t>(done), tokens);
      done = at + found->first.size();
      tokens.push_back({found->second, static_cast<int64_t>(at), static_cast<int64_t>(done)});
    }
    encode_words(whole.substr(done), static_cast<int64_t>(done), tokens);
    if (length_ > 0) tokens.resize(std::min(tokens.size(), static_cast<size_t>(length_ - (wraps ? 1 : 0))));
    if (wraps) tokens.push_back({wrapping_->second, 0, 0});
    return tokens;
  }

  void encode_words(std::string_view bytes, int64_t offset, std::vector<Token>& tokens) const {
    const std::u32string characters = decode_utf8(bytes);
    for (std::u32string_view rest = characters; !rest.empty();) {
      const size_t length = word_length(rest);
      size_t size = 0;
      for (const char32_t character : rest.substr(0, length)) size += utf8_size(character);
      // A word's leading space is no part of its offsets, and for CLIP no part of the word.
      const size_t skipped = is_clip_ && bytes[0] == ' ' ? 1 : 0;
      const size_t first = tokens.size();
      if (size > skipped)
        pairs_->encode(bytes.substr(skipped, size - skipped), offset + static_cast<int64_t>(skipped), tokens);
      if (!is_clip_ && bytes[0] == ' ') ++tokens[first].begin;
      rest.remove_prefix(length);
      bytes.remove_prefix(size);
      offset += static_cast<int64_t>(size);
    }
  }

  bool is_clip_;
  int64_t length_;
  bool wants_offsets_;
  std::shared_ptr<BytePairs> pairs_;
  int64_t padding_ = 0;
  std::optional<std::pair<int64_t, int64_t>> wrapping_;
  std::vector<std::pair<std::string, int64_t>> marked_;  // Added and special tokens, the longest first.
  std::array<bool, 256> starts_marked_{};
};

}  // namespace

void add_contrib_bpe_ops(Registry& ops) {
  for (const char* name : {"CLIPTokenizer", "RobertaTokenizer"})
    add(ops, name, [](const Node& node) -> Kernel { return BpeTokenizer(node); });
  // `wrap` adds the exact rules, which onnxruntime-extensions ignores.
  add(ops, "GPT2Tokenizer", [](const Node& node) {
    return node.attributes.contains("rules") ? tokenizer::hugging_face_tokenizer(node) : Kernel(BpeTokenizer(node));
  });
}

}  // namespace rushlight::ops
