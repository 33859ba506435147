// rushlight:SeparableConv: a depthwise convolution with the dense one before it, the 1x1 after it, or both.
// Large images go through them row by row, so that the wide values between them never leave the cache.
#include <algorithm>

#include "ops/fast/conv.h"
#include "ops/fast/window_rows.h"

namespace rushlight::ops::fast {
namespace {

// A row is one product, which must be tall enough to pay for reading all the weights.
constexpr int64_t kLeastWidth = 24;
constexpr int64_t kMostWeights = 64 << 10;

bool is_conv(const Node* node, Conv::Kind kind) {
  return node && node->qualified_op() == "rushlight:Conv" && Conv::kind_of(*node) == kind &&
         tensor_attr(*node, "weights").dim() == 4 && tensor_attr(*node, "weights").numel() <= kMostWeights;
}

bool is_pointwise(const Node& node) {
  const auto all_are = [&](const char* key, int64_t value) {
    const Ints values = node.attr<Ints>(key, {});
    return std::ranges::count(values, value) == std::ssize(values);
  };
  return is_conv(&node, Conv::Kind::kDense) && tensor_attr(node, "weights").sizes().slice(2) == at::IntArrayRef{1, 1} &&
         all_are("strides", 1) && all_are("pads", 0);
}

std::optional<Patch> chain_convolutions(const Node& node, const GraphView& graph) {
  const Node* producer = graph.uses(node.inputs[0]) == 1 ? graph.producer(node.inputs[0]) : nullptr;
  const bool has_one_source = node.inputs.size() == (node.flag("residual") ? 2 : 1);
  if (!producer || producer->domain != kDomain || producer->flag("residual") || !has_one_source) return std::nullopt;
  std::vector<Node> chain =
      producer->op_type == "SeparableConv" ? producer->attr<Graph>("original").nodes : std::vector{*producer};
  const bool continues = is_conv(&node, Conv::Kind::kDepthwise)
                             ? is_conv(producer, Conv::Kind::kDense)
                             : is_pointwise(node) && is_conv(&chain.back(), Conv::Kind::kDepthwise);
  if (!continues) return std::nullopt;
  Node fused = fused_node("SeparableConv", node, producer->inputs);
  if (node.flag("residual")) {
    fused.inputs.push_back(node.inputs[1]);
    fused.attributes["residual"] = {int64_t{1}};
  }
  chain.push_back(node);
  fused.attributes["original"] = {Graph{.nodes = std::move(chain)}};
  return Patch::replace_with(std::move(fused));
}

// The input of the depthwise convolution, for one thread: the last rows that the dense one has made.
class ExpandedRows {
 public:
  ExpandedRows(const Conv& expand, const WindowRows& windows, const Geometry& reader)
      : expand_(expand),
        windows_(windows),
        width_(reader.input[1]),
        held_(static_cast<size_t>(std::min(reader.extent(0), reader.input[0])), -1),
        ring_(allocate({std::ssize(held_), width_, expand.outputs()})) {}

  const float* operator()(int64_t row) {
    const int64_t slot = row % std::ssize(held_);
    float* data = ring_.data_ptr<float>() + slot * width_ * expand_.outputs();
    if (std::exchange(held_[static_cast<size_t>(slot)], row) != row)
      multiply(windows_.rows(row * width_, width_), expand_.panels(),
               {data, expand_.outputs(), expand_.epilogue().steps()});
    return data;
  }

 private:
  const Conv& expand_;
  const WindowRows& windows_;
  int64_t width_;
  Ints held_;  // The row in each slot.
  Tensor ring_;
};

class SeparableConv {
 public:
  explicit SeparableConv(const Node& node) {
    const std::vector<Node>& chain = node.attr<Graph>("original").nodes;
    for (const Node& member : chain) convs_.emplace_back(member);
    expands_ = Conv::kind_of(chain.front()) == Conv::Kind::kDense;
    projects_ = Conv::kind_of(chain.back()) == Conv::Kind::kDense;
  }

  void operator()(Call& call) const {
    Sources sources(call, convs_.back().epilogue().has_residual(), 4);
    std::vector<Geometry> geometries;
    Ints shape = sources.shape;
    bool is_wide = true;
    for (const Conv& conv : convs_) {
      const Geometry& g = geometries.emplace_back(conv.geometry(shape));
      is_wide &= element_count(g.input) > 0 && g.output[1] >= kLeastWidth &&
                 !Winograd::pays(g, shape[0], &conv == &depthwise() ? 1 : shape[1], conv.outputs());
      shape = image_shape(shape[0], conv.outputs(), g.output);
    }
    if (is_wide) {
      const Tensor y = allocate_channels_last(shape);
      call.set(0, convs_.back().epilogue().apply(
                      call, y, [&](const simd::Epilogue& steps) { by_rows(sources, geometries, y, steps); }));
      return;
    }
    for (const Conv& conv : convs_) sources = Sources(conv(sources, call));
    call.set(0, sources.images[0]);
  }

 private:
  const Conv& depthwise() const { return convs_[expands_ ? 1 : 0]; }

  // What a thread keeps from one part of its work to the next.
  struct Worker {
    Stencil stencil;
    std::optional<ExpandedRows> expanded;
    Tensor filtered;  // One row.
  };

  void by_rows(const Sources& sources, const std::vector<Geometry>& geometries, const Tensor& y,
               const simd::Epilogue& steps) const {
    const Geometry& g = geometries[expands_ ? 1 : 0];
    const int64_t channels = depthwise().outputs();
    const int64_t row_size = g.output[1] * y.size(1);
    const Tensor x = expands_ ? Tensor{} : sources.joined();
    const auto windows =
        expands_ ? std::make_unique<WindowRows>(sources.images, sources.shape[1], geometries[0]) : nullptr;
    std::vector<std::optional<Worker>> workers(static_cast<size_t>(at::get_num_threads()));
    share_work(y.size(0) * g.output[0], 1, [&](int64_t begin, int64_t end) {
      std::optional<Worker>& own = workers[static_cast<size_t>(at::get_thread_num()) % workers.size()];
      if (!own) {
        own.emplace(depthwise().stencil(g), std::nullopt, allocate({g.output[1], channels}));
        if (windows) own->expanded.emplace(convs_.front(), *windows, g);
      }
      const auto source = [&](int64_t row) {
        return own->expanded ? (*own->expanded)(row) : floats(x) + row * g.input[1] * channels;
      };
      auto* filtered = own->filtered.data_ptr<float>();
      for (int64_t row = begin; row < end; ++row) {
        const Destination out{y.data_ptr<float>() + row * row_size, y.size(1), steps.at(row * row_size, 0)};
        own->stencil.write_row(row, source, projects_ ? filtered : out.data,
                               projects_ ? depthwise().epilogue().steps() : out.epilogue);
        if (projects_) multiply(Rows::of(filtered, g.output[1], channels), convs_.back().panels(), out);
      }
    });
  }

  std::vector<Conv> convs_;
  bool expands_;
  bool projects_;
};

}  // namespace

void add_separable(Registry& ops) {
  add_fused(ops, "SeparableConv", [](const Node& node) -> Kernel { return SeparableConv(node); });
  add_cpu_rule(ops, {"chain_convolutions", Stage::kFuse, {"rushlight:Conv"}, chain_convolutions});
}

}  // namespace rushlight::ops::fast
