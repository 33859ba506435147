// The steps around a classifier, and wrapping a model in steps.
#include "rushlight/steps.h"

#include <ATen/ATen.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include "rushlight/files.h"
#include "rushlight/value_files.h"
#include "support/text.h"
#include "toolkit/files/media.h"

namespace rushlight::trace {
namespace {

using Json = nlohmann::json;
using Pre = WrapOptions::Pre;

constexpr int64_t kAntialiasOpset = 18;
constexpr double kCroppedShare = 0.875;

// A label may come with its id, as in ["n01440764", "tench"].
Names labels_of(const Json& json) {
  const Json& table = json.contains("id2label") ? json["id2label"] : json;
  Names labels;
  for (size_t i = 0; i < table.size(); ++i) {
    const Json& label = table.is_array() ? table[i] : table.at(std::to_string(i));
    labels.push_back(label.is_array() && !label.empty() ? label.back() : label);
  }
  return labels;
}

std::optional<int64_t> fixed_size(const Type& type, size_t from_back) {
  if (!type.shape || type.shape->size() < from_back) return std::nullopt;
  const std::optional<int64_t> size = (*type.shape)[type.shape->size() - from_back].size;
  return size > 0 ? size : std::nullopt;
}

Traced image_for(Tracer& tracer, const ValueInfo& input) {
  const size_t rank = input.type.shape ? input.type.shape->size() : 4;
  const bool is_channels_last = fixed_size(input.type, 1) == 3 && fixed_size(input.type, 3) != 3;
  const bool takes_image = (rank == 3 || rank == 4) &&
                           (is_channels_last || fixed_size(input.type, 3).value_or(3) == 3) &&
                           fixed_size(input.type, 4).value_or(1) == 1 && input.type.element != ElementType::kString &&
                           input.type.element != ElementType::kUndefined && is_real(dtype_of(input.type.element));
  require(takes_image, "input '{}' is {}, which is not one RGB image of floats", input.name, describe(input.type));
  const size_t width_axis = is_channels_last ? 2 : 1;
  Traced image = imagenet_input(tracer.input("image", tensor_type(ElementType::kUInt8, {-1})),
                                fixed_size(input.type, width_axis + 1).value_or(224),
                                fixed_size(input.type, width_axis).value_or(224));
  if (is_channels_last) image = image.permute({0, 2, 3, 1});
  return rank == 3 ? image[0] : image;
}

// What the tokens give for an input, going by its name. One of fixed length is padded, and refuses a longer text.
std::optional<Traced> tokens_for(const Tokens& tokens, const ValueInfo& input, bool is_first) {
  const auto is_called = [&](std::initializer_list<std::string_view> parts) {
    return std::ranges::any_of(parts, [&](std::string_view part) { return input.name.contains(part); });
  };
  std::optional<Traced> given;
  if (is_called({"mask"})) {
    given = tokens.mask;
  } else if (is_called({"type", "segment"})) {
    given = tokens.mask * 0;
  } else if (is_called({"position"})) {
    given = tokens.mask.cumsum(1) - 1;
    given = apply("Max", {*given, 0});
  } else if (is_first || input.name == "input_ids") {
    given = tokens.ids;
  }
  if (!given || input.name.starts_with("decoder_")) return std::nullopt;
  require(!input.type.shape || input.type.shape->size() == 2, "input '{}' is {}, but tokens have rank 2", input.name,
          describe(input.type));
  if (const auto length = fixed_size(input.type, 1)) {
    Tracer tracer = given->tracer();
    given = cat({*given, tracer.zeros({given->size(0), *length - given->size(1)}, ElementType::kInt64)}, 1);
  }
  return given;
}

Arguments arguments_for(Tracer& tracer, const Model& model, const WrapOptions& options) {
  std::vector<ValueInfo> inputs = model.graph.inputs;
  std::set<std::string> initialized;
  for (const Constant& initializer : model.graph.initializers) initialized.insert(initializer.name);
  std::erase_if(inputs, [&](const ValueInfo& input) { return initialized.contains(input.name); });
  require(!inputs.empty() || options.pre == Pre::kNothing, "the model has no input to prepare");
  std::optional<Tokens> tokens;
  if (options.pre == Pre::kGpt2 || options.pre == Pre::kBert) {
    const Traced texts = tracer.input("text", tensor_type(ElementType::kString, {-1}));
    tokens = (options.pre == Pre::kGpt2 ? gpt2_tokens : bert_tokens)(texts, options.vocabulary);
  }
  Arguments arguments;
  for (const ValueInfo& input : inputs) {
    std::optional<Traced> prepared = tokens ? tokens_for(*tokens, input, arguments.empty()) : std::nullopt;
    if (options.pre == Pre::kImageNet && arguments.empty()) prepared = image_for(tracer, input);
    arguments.emplace_back(prepared ? prepared->to(input.type.element) : tracer.input(input.name, input.type));
  }
  return arguments;
}

}  // namespace

Traced imagenet_input(const Traced& file, int64_t height, int64_t width) {
  Tracer tracer = file.tracer();
  require(tracer.opset() >= kAntialiasOpset, "preparing an image needs opset {} or later", kAntialiasOpset);
  // Not the standard's ImageDecoder, which ONNX Runtime lacks.
  const Traced pixels = apply("com.microsoft.extensions:DecodeImage", {file}, {{"color_space", "rgb"}})
                            .with_type(tensor_type(ElementType::kUInt8, {-1, -1, 3}));
  const Traced sides = pixels.shape()[Slice{0, 2}];
  const Traced short_side = apply("Min", {sides[0], sides[1]});
  const Traced scaled_sides =
      sides * static_cast<int64_t>(static_cast<double>(std::max(height, width)) / kCroppedShare) / short_side;
  const Traced image = pixels.permute({2, 0, 1}).unsqueeze(0).to(ElementType::kFloat);
  const Traced scaled = apply("Resize", {image, std::nullopt, std::nullopt, tracer.sizes({1, 3, scaled_sides})},
                              {{"mode", "linear"}, {"antialias", 1}, {"exclude_outside", 1}});
  const Ints crop{height, width};
  const Traced corner = apply("Round", {(scaled_sides - crop).to(ElementType::kFloat) / 2}).to(ElementType::kInt64);
  const Traced cropped = apply("Slice", {scaled, corner, corner + crop, Ints{2, 3}});
  const auto by_channel = [](const Floats& numbers) { return at::tensor(numbers).view({3, 1, 1}) * 255; };
  return ((cropped - by_channel({0.485F, 0.456F, 0.406F})) / by_channel({0.229F, 0.224F, 0.225F}))
      .with_type(tensor_type(ElementType::kFloat, {1, 3, height, width}));
}

Ranking top_k(const Traced& logits, int64_t k, const Names& labels) {
  Tracer tracer = logits.tracer();
  const Traced count = apply("Min", {logits.size(-1), k});
  const Outputs best = tracer.op("TopK", {logits.to(ElementType::kFloat).softmax(), tracer.sizes({count})});
  const auto like_logits = [&](const Traced& x) {
    return logits.type().shape ? x.with_type(tensor_type(x.type().element, Ints(logits.type().shape->size(), -1))) : x;
  };
  Ranking ranking{like_logits(best[0]), like_logits(best[1])};
  if (!labels.empty()) ranking.labels = tracer.constant(labels, "label_names")[ranking.indices];
  return ranking;
}

Names load_labels(const std::filesystem::path& path) {
  const std::string content = read_file(path);
  return in_context([&] { return text("'{}' is not a list of labels", path.string()); },
                    [&] {
                      Names labels = extension_of(path) == ".json" ? labels_of(Json::parse(content))
                                                                   : parse_lines(content, {}).strings().items;
                      while (!labels.empty() && labels.back().empty()) labels.pop_back();
                      require(!labels.empty(), "it has none");
                      return labels;
                    });
}

Model wrap(const Model& model, const WrapOptions& options) {
  require(options.pre != Pre::kNothing || options.top_k > 0, "there is no step to wrap the model in");
  // The model keeps its opset where the steps allow it.
  const int64_t oldest = options.pre == Pre::kImageNet ? kAntialiasOpset : 13;
  const int64_t opset = std::max(model.opsets.contains("") ? model.opsets.at("") : 0, oldest);
  Tracer tracer({.opset = opset, .compute = false, .registry = options.registry});
  const Arguments arguments = arguments_for(tracer, model, options);
  const TracedList results = tracer.call(model, arguments);
  require(!results.empty(), "the model has no output");
  if (options.top_k > 0) {
    const ValueInfo& scores = model.graph.outputs[0];
    const int64_t classes = fixed_size(scores.type, 1).value_or(std::ssize(options.labels));
    require(options.labels.empty() || classes == std::ssize(options.labels),
            "there are {} labels, but '{}' has {} classes", options.labels.size(), scores.name, classes);
    // A model that ends in a softmax of its own must not get a second one.
    const bool is_normalized = std::ranges::any_of(
        model.graph.nodes, [&](const Node& node) { return node.is("Softmax") && node.outputs == Names{scores.name}; });
    const Ranking ranking =
        top_k(is_normalized ? apply("Log", {results[0]}) : results[0], options.top_k, options.labels);
    if (ranking.labels) tracer.output("labels", *ranking.labels);
    tracer.output("probabilities", ranking.probabilities);
    tracer.output("indices", ranking.indices);
  }
  for (size_t i = options.top_k > 0 ? 1 : 0; i < results.size(); ++i)
    tracer.output(model.graph.outputs[i].name, results[i]);
  Model wrapped = tracer.model();
  wrapped.doc = model.doc;
  wrapped.metadata = model.metadata;
  return wrapped;
}

}  // namespace rushlight::trace
