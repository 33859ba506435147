#include "ops/ml/common.h"

namespace rushlight::ops::ml {

PostTransform post_transform_of(const Node& node) {
  return static_cast<PostTransform>(
      node.choice("post_transform", {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"}));
}

Tensor transform_scores(const Tensor& scores, PostTransform transform) {
  switch (transform) {
    case PostTransform::kSoftmax: return scores.softmax(1);
    case PostTransform::kLogistic: return scores.sigmoid();
    case PostTransform::kSoftmaxZero:
      return scores.masked_fill(scores == 0, -kInfinity).softmax(1).masked_fill(scores == 0, 0);
    case PostTransform::kProbit: return at::special_ndtri(scores);
    default: return scores;
  }
}

Value list_attr(const Node& node, std::initializer_list<std::string> keys) {
  for (const std::string& key : keys) {
    const auto found = node.attributes.find(key);
    if (found == node.attributes.end()) continue;
    const auto& held = found->second.value;
    Value list;
    if (const auto* integers = std::get_if<Ints>(&held)) {
      list = int_tensor(*integers);
    } else if (const auto* reals = std::get_if<Floats>(&held)) {
      list = at::tensor(*reals, at::kFloat);
    } else if (const auto* strings = std::get_if<Names>(&held)) {
      list = string_list(*strings);
    } else {
      list = carried(Carry::kBits, node.attr<Constant>(key).value, [](const Tensor& x) { return x.flatten(); });
    }
    if (list.shape()[0] > 0) return list;
  }
  return {};
}

Tensor numbers_attr(const Node& node, std::initializer_list<std::string> keys) {
  const Value list = list_attr(node, keys);
  return list.is_none() ? at::empty({0}, at::kDouble) : convert(list.tensor(), at::kDouble);
}

Value labels_of(const Node& node) {
  Value labels = list_attr(node, {"classlabels_strings", "classlabels_ints", "classlabels_int64s"});
  require(!labels.is_none(), "it has no class labels");
  return labels;
}

Value pick(const Value& list, const Tensor& positions) {
  if (list.is_tensor()) return carried(Carry::kBits, list, [&](const Tensor& items) { return items.take(positions); });
  Strings picked{.shape = positions.sizes().vec()};
  for (const int64_t position : to_ints(positions))
    picked.items.push_back(list.strings().items.at(static_cast<size_t>(position)));
  return picked;
}

Tensor feature_rows(const Tensor& x) {
  require(x.dim() > 0, "the input must have rank 1 or more");
  return flatten_at(x, x.dim() == 1 ? 0 : 1).to(at::kCPU, at::kDouble);
}

Tensor as_declared(const Tensor& result, const Context& context) {
  return result.to(context.device, context.precision == Precision::kFloat64 ? at::kDouble : at::kFloat);
}

}  // namespace rushlight::ops::ml
