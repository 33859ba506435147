// Tokenizers from a model's Hugging Face files.
#include <ATen/ATen.h>
#include <nlohmann/json.hpp>

#include "rushlight/files.h"
#include "rushlight/steps.h"
#include "toolkit/media.h"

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

// The whole tokenizer in one file, or an empty object if the folder has the older files.
Json read_tokenizer(const fs::path& folder, const std::string& kind, const Names& older_files) {
  require(!folder.empty(), "a tokenizer needs the folder of its vocabulary");
  const Json tokenizer = read_json(folder / "tokenizer.json");
  const bool has_older =
      std::ranges::all_of(older_files, [&](const std::string& name) { return fs::exists(folder / name); });
  require(has_older || !tokenizer.empty(), "'{}' has neither tokenizer.json nor {}", folder.string(),
          join(older_files, " and "));
  require(tokenizer.empty() ||
              tokenizer.at("model").value("type", tokenizer["model"].contains("merges") ? "BPE" : "WordPiece") == kind,
          "the tokenizer in '{}' is not of the kind {}", folder.string(), kind);
  return tokenizer;
}

struct BytePairFiles {
  Vocabulary vocabulary;
  Names merges;
  std::map<int64_t, std::string> added;
  Ints special;

  explicit BytePairFiles(const fs::path& folder) {
    const Json tokenizer = read_tokenizer(folder, "BPE", {"vocab.json", "merges.txt"});
    if (tokenizer.empty()) {
      vocabulary = read_json(folder / "vocab.json");
      merges = read_lines(folder / "merges.txt");
      for (const Json file = read_json(folder / "added_tokens.json"); const auto& item : file.items())
        added[item.value()] = item.key();
    } else {
      const Json& splitter = tokenizer.at("pre_tokenizer");
      require(splitter.is_object() && splitter.value("type", "") == "ByteLevel" &&
                  !splitter.value("add_prefix_space", false),
              "the tokenizer in '{}' does not split words as GPT-2's does", folder.string());
      vocabulary = tokenizer["model"].at("vocab");
      merges = {"#version"};
      for (const Json& merge : tokenizer["model"].at("merges"))
        merges.push_back(merge.is_string() ? merge.get<std::string>() : join(merge.get<Names>(), " "));
      for (const Json& token : tokenizer.value("added_tokens", Json::array())) {
        added[token.at("id")] = token.at("content");
        if (token.value("special", false)) special.push_back(token["id"]);
      }
    }
    if (vocabulary.contains(kEndOfText)) special.push_back(vocabulary[kEndOfText]);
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

Settings word_piece_settings(const fs::path& folder) {
  const Json tokenizer = read_tokenizer(folder, "WordPiece", {"vocab.txt"});
  Json options = read_json(folder / "tokenizer_config.json");
  Settings settings;
  if (tokenizer.empty()) {
    Names tokens = read_lines(folder / "vocab.txt");
    std::ranges::replace(tokens, "", " ");  // The operator would skip a blank line, and shift the ids after it.
    settings.emplace("vocab_file", join(tokens, "\n"));
  } else {
    settings.emplace("vocab_file", tokenizer["model"].at("vocab").get<Vocabulary>());
    if (const Json normalizer = tokenizer.value("normalizer", Json());
        normalizer.contains("lowercase") && !options.contains("do_lower_case"))
      options.update(
          {{"do_lower_case", normalizer["lowercase"]}, {"strip_accents", normalizer.value("strip_accents", Json())}});
  }
  const bool lowers = options.value("do_lower_case", true);
  settings.emplace("do_lower_case", lowers);
  settings.emplace("strip_accents",
                   options["strip_accents"].is_boolean() ? options["strip_accents"].get<bool>() : lowers);
  return settings;
}

template <class Make>
auto from_files(const Make& make) {
  try {
    return make();
  } catch (const Json::exception& error) {
    fail("the tokenizer's files are not as Hugging Face writes them: {}", error.what());
  }
}

}  // namespace

Tokens gpt2_tokens(const Traced& texts, const fs::path& folder) {
  BytePairFiles files = from_files([&] { return BytePairFiles(folder); });
  Settings settings{{"vocab", files.vocabulary}, {"merges", join(files.merges, "\n")}};
  std::erase_if(files.added, [](const auto& entry) { return entry.second == kEndOfText; });
  if (!files.added.empty())
    settings.emplace("added_token", join(files.added, "\n",
                                         [](const auto& entry) { return text("{}={}", entry.second, entry.first); }));
  const Outputs tokens = texts.tracer().op("ai.onnx.contrib:GPT2Tokenizer", {texts}, settings, 2);
  const Type matrix = tensor_type(ElementType::kInt64, {-1, -1});
  return {tokens[0].with_type(matrix), tokens[1].with_type(matrix)};
}

Traced gpt2_text(const Traced& ids, const fs::path& folder) {
  const BytePairFiles files = from_files([&] { return BytePairFiles(folder); });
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

Tokens bert_tokens(const Traced& texts, const fs::path& folder) {
  const Settings settings = from_files([&] { return word_piece_settings(folder); });
  Tracer tracer = texts.tracer();
  const auto widened = [&](const Traced& matrix, const Traced& width) {
    return apply("Pad", {matrix, tracer.sizes({0, 0, 0, width - matrix.size(1)})});
  };
  // The operator would take two texts for one pair, so each goes through it alone.
  const Traced none = tracer.zeros({0, 0}, ElementType::kInt64);
  const TracedList rows = tracer.loop(texts.size(0), {none, none}, [&](const Traced& index, const TracedList& before) {
    const Outputs tokens = tracer.op("ai.onnx.contrib:BertTokenizer", {texts[index.unsqueeze(0)]}, settings, 3);
    const auto as_row = [&](size_t output) {
      return tokens[output].with_type(tensor_type(ElementType::kInt64, {-1})).unsqueeze(0);
    };
    const Traced ids = as_row(0);
    const Traced width = apply("Max", {before[0].size(1), ids.size(1)});
    return Step{{cat({widened(before[0], width), widened(ids, width)}),
                 cat({widened(before[1], width), widened(as_row(2), width)})}};
  });
  return {rows[0], rows[1]};
}

}  // namespace rushlight::trace
