// Tokenizers from a model's Hugging Face files.
#include <ATen/ATen.h>
#include <nlohmann/json.hpp>

#include "rushlight/files.h"
#include "rushlight/plan.h"
#include "rushlight/steps.h"
#include "support/text.h"
#include "toolkit/files/media.h"

namespace rushlight::trace {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Vocabulary = std::map<std::string, int64_t>;

constexpr const char* kEndOfText = "<|endoftext|>";

Json read_json(const fs::path& path) {
  if (!fs::exists(path)) return Json::object();
  return in_context([&] { return text("'{}'", path.string()); }, [&] { return Json::parse(read_file(path)); });
}

Names read_lines(const fs::path& path) {
  return in_context([&] { return text("'{}'", path.string()); },
                    [&] { return parse_lines(read_file(path), {}).strings().items; });
}

// transformers writes a special token as its text, or as an object that has that as its "content".
Json special_token(const Json& config, const std::string& key, const Json& fallback) {
  const Json token = config.value(key, fallback);
  return token.is_object() ? token.at("content") : token;
}

// What tokenizer.json would list: the `special` tokens that the vocabulary has, and those that the other files add.
Json added_tokens_of(const fs::path& folder, const Json& config, const Json& vocabulary, const Json& special) {
  std::map<int64_t, Json> by_id;
  for (const Json file = read_json(folder / "added_tokens.json"); const auto& item : file.items())
    by_id[item.value()] = {{"content", item.key()}};
  for (const Json& token : special) {
    if (token.is_string() && vocabulary.contains(token))
      by_id[vocabulary[token]] = {{"content", token}, {"special", true}};
  }
  for (const Json listed = config.value("added_tokens_decoder", Json::object()); const auto& item : listed.items())
    by_id[Json::parse(item.key())] = item.value();
  Json tokens = Json::array();
  for (auto& [id, token] : by_id) {
    token["id"] = id;
    tokens.push_back(token);
  }
  return tokens;
}

Json from_vocab_and_merges(const fs::path& folder, const Json& config) {
  const Json vocabulary = read_json(folder / "vocab.json");
  const bool has_markers =
      vocabulary.contains("<|startoftext|>") || (vocabulary.contains("<s>") && !vocabulary.contains(kEndOfText)) ||
      config.value("add_bos_token", false) || !config.value("tokenizer_class", "GPT2").starts_with("GPT2");
  require(!has_markers, "'{}' holds another tokenizer than GPT-2's, whose rules only a tokenizer.json states",
          folder.string());
  Names merges = read_lines(folder / "merges.txt");
  std::erase_if(merges, [](const std::string& line) { return line.empty() || line.starts_with("#version"); });
  return {{"model", {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", merges}}},
          {"added_tokens", added_tokens_of(folder, config, vocabulary, Json::array({kEndOfText}))},
          {"pre_tokenizer", {{"type", "ByteLevel"}, {"add_prefix_space", config.value("add_prefix_space", false)}}}};
}

Json from_vocab_txt(const fs::path& folder, const Json& config) {
  Json vocabulary = Json::object();
  for (int64_t id = 0; const std::string& token : read_lines(folder / "vocab.txt")) vocabulary[token] = id++;
  const Json unknown = special_token(config, "unk_token", "[UNK]");
  const Json start = special_token(config, "cls_token", "[CLS]");
  const Json end = special_token(config, "sep_token", "[SEP]");
  const Json special = Json::array({unknown, start, end, special_token(config, "pad_token", "[PAD]"),
                                    special_token(config, "mask_token", "[MASK]")});
  const auto with_id = [&](const Json& token) { return Json::array({token, vocabulary.at(token)}); };
  return {{"model", {{"type", "WordPiece"}, {"vocab", vocabulary}, {"unk_token", unknown}}},
          {"added_tokens", added_tokens_of(folder, config, vocabulary, special)},
          {"normalizer",
           {{"type", "BertNormalizer"},
            {"lowercase", config.value("do_lower_case", true)},
            {"strip_accents", config.value("strip_accents", Json())},
            {"handle_chinese_chars", config.value("tokenize_chinese_chars", true)}}},
          {"pre_tokenizer", {{"type", "BertPreTokenizer"}}},
          {"post_processor", {{"type", "BertProcessing"}, {"cls", with_id(start)}, {"sep", with_id(end)}}}};
}

// A tokenizer.json in its parts, or what the older files amount to.
struct TokenizerFiles {
  Json rules;
  Vocabulary vocabulary;
  Names merges{"#version"};
  std::map<int64_t, std::string> added;
  Ints special;

  TokenizerFiles(const fs::path& folder, const std::string& kind) {
    require(!folder.empty(), "a tokenizer needs the folder of its vocabulary");
    const Json config = read_json(folder / "tokenizer_config.json");
    rules = read_json(folder / "tokenizer.json");
    if (rules.empty()) {
      const Names older = kind == "BPE" ? Names{"vocab.json", "merges.txt"} : Names{"vocab.txt"};
      require(std::ranges::all_of(older, [&](const std::string& name) { return fs::exists(folder / name); }),
              "'{}' has neither tokenizer.json nor {}", folder.string(), join(older, " and "));
      rules = kind == "BPE" ? from_vocab_and_merges(folder, config) : from_vocab_txt(folder, config);
    }
    Json& model = rules.at("model");
    const bool is_unigram = model.at("vocab").is_array();
    model.emplace("type", model.contains("merges") ? "BPE"
                          : is_unigram             ? "Unigram"
                                                   : "WordPiece");  // Old files do not say.
    require(model["type"] == kind, "the tokenizer in '{}' is of the kind {}, not {}", folder.string(),
            model["type"].get<std::string>(), kind);
    vocabulary = model["vocab"];
    for (const Json& merge : model.value("merges", Json::array()))
      merges.push_back(merge.is_string() ? merge.get<std::string>() : join(merge.get<Names>(), " "));
    model.erase("vocab");
    model.erase("merges");
    for (const Json& token : rules.value("added_tokens", Json::array())) {
      added[token.at("id")] = token.at("content");
      if (token.value("special", false)) special.push_back(token["id"]);
    }
    if (!rules["padding"].is_object()) rules["padding"] = {{"pad_id", padding_id(config)}};
  }

  // RoBERTa and MPNet count their positions by it.
  int64_t padding_id(const Json& config) const {
    const Json named = special_token(config, "pad_token", Json());
    for (const Json& candidate : {named, Json("<pad>"), Json("[PAD]")}) {
      const auto found = std::ranges::find_if(added, [&](const auto& entry) { return candidate == entry.second; });
      if (found != added.end()) return found->first;
    }
    return 0;
  }

  // Whether GPT2Tokenizer, which onnxruntime-extensions has too, follows these rules by itself.
  bool is_plain_gpt2() const {
    const auto is_plain = [](const Json& token) {
      return !token.value("lstrip", false) && !token.value("rstrip", false) && !token.value("single_word", false) &&
             token.at("content").get<std::string>().find_first_of("\r\n") == std::string::npos;
    };
    const Json split = rules.value("pre_tokenizer", Json());
    const Json post = rules.value("post_processor", Json());
    const Json suffix = rules["model"].value("end_of_word_suffix", Json());
    return rules["model"]["type"] == "BPE" && (suffix.is_null() || suffix.get<std::string>().empty()) &&
           rules.value("normalizer", Json()).is_null() && split.is_object() && split.value("type", "") == "ByteLevel" &&
           !split.value("add_prefix_space", true) && split.value("use_regex", true) &&
           (post.is_null() || post.at("type") == "ByteLevel" || post.value("single", Json()).size() == 1) &&
           std::ranges::all_of(rules.value("added_tokens", Json::array()), is_plain);
  }
};

// GPT-2 spells printable bytes as themselves, and the others as the characters from 256 up.
std::map<int64_t, int64_t> bytes_by_character() {
  std::map<int64_t, int64_t> bytes;
  for (int64_t byte = 0, next = 256; byte < 256; ++byte) {
    const bool is_printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    bytes[is_printable ? byte : next++] = byte;
  }
  return bytes;
}

template <class Make>
auto from_files(const Make& make) {
  try {
    return make();
  } catch (const Json::exception& error) {
    fail("the tokenizer's files are not as Hugging Face writes them: {}", error.what());
  }
}

Tokens tokens_of(const Traced& texts, TokenizerFiles files) {
  Node trial{.op_type = "Tokenizer", .domain = "ai.rushlight", .opset = 1};
  Settings settings;
  for (const auto& [key, value] : {std::pair("rules", files.rules.dump()),
                                   {"vocab", Json(files.vocabulary).dump()},
                                   {"merges", join(files.merges, "\n")}}) {
    trial.attributes[key] = {value};
    settings.emplace(key, value);
  }
  // A tracer that computes nothing would not notice a feature that the operator refuses.
  in_context([] { return "the tokenizer cannot be wrapped"; },
             [&] { build_kernel(trial, {.registry = &standard_registry()}); });

  const bool is_portable = files.is_plain_gpt2();
  std::erase_if(files.added, [](const auto& entry) { return entry.second == kEndOfText; });
  if (is_portable && !files.added.empty())
    settings.emplace("added_token", join(files.added, "\n",
                                         [](const auto& entry) { return text("{}={}", entry.second, entry.first); }));
  const Outputs tokens =
      texts.tracer().op(is_portable ? "ai.onnx.contrib:GPT2Tokenizer" : trial.qualified_op(), {texts}, settings, 2);
  const Type matrix = tensor_type(ElementType::kInt64, {-1, -1});
  return {tokens[0].with_type(matrix), tokens[1].with_type(matrix)};
}

}  // namespace

Tokens gpt2_tokens(const Traced& texts, const fs::path& folder) {
  return from_files([&] { return tokens_of(texts, {folder, "BPE"}); });
}

Tokens bert_tokens(const Traced& texts, const fs::path& folder) {
  return from_files([&] { return tokens_of(texts, {folder, "WordPiece"}); });
}

Traced gpt2_text(const Traced& ids, const fs::path& folder) {
  const TokenizerFiles files = from_files([&] { return TokenizerFiles(folder, "BPE"); });
  const Settings settings{{"id_vocab", files.vocabulary},
                          {"byte_decoder", bytes_by_character()},
                          {"added_tokens", files.added},
                          {"all_special_ids", join(files.special, "\n")},
                          {"skip_special_tokens", 1}};
  // Row by row, which is all that onnxruntime-extensions can do.
  Tracer tracer = ids.tracer();
  const Traced rows = ids.rank() == 1 ? ids.unsqueeze(0) : ids;
  const TracedList texts = tracer.loop(rows.size(0), {}, [&](const Traced& row, const TracedList&) {
    const Traced decoded = apply("ai.onnx.contrib:BpeDecoder", {rows[row]}, settings);
    return Step{.scanned = {decoded.with_type(tensor_type(ElementType::kString, {1}))[0]}};
  });
  return texts[0];
}

}  // namespace rushlight::trace
