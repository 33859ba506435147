// What the operators of ai.onnx.ml share.
#pragma once

#include "ops/common.h"

namespace rushlight::ops::ml {

template <class Definition>
Operator& add(Registry& ops, const std::string& name, int64_t since, Definition definition) {
  return ops.add("ai.onnx.ml:" + name, since, std::move(definition)).runs_on(Placement::kHost);
}

/// In the order of TreeEnsemble's numbers.
enum class PostTransform : uint8_t { kNone, kSoftmax, kLogistic, kSoftmaxZero, kProbit };

PostTransform post_transform_of(const Node& node);
/// `scores` is [rows, classes].
Tensor transform_scores(const Tensor& scores, PostTransform transform);

/// The list in whichever of these attributes is set and not empty, as a tensor of rank 1; none if none is.
Value list_attr(const Node& node, std::initializer_list<std::string> keys);
/// The same as doubles; empty if none is set.
Tensor numbers_attr(const Node& node, std::initializer_list<std::string> keys);
/// A classifier's labels: integers or strings.
Value labels_of(const Node& node);
/// The items of a list at the given positions, in the shape of `positions`.
Value pick(const Value& list, const Tensor& positions);

/// The input as [rows, features] of double on the host. A vector is one row.
Tensor feature_rows(const Tensor& x);
/// Rounds a result to the float that the schema declares, unless the run is in float64.
Tensor as_declared(const Tensor& result, const Context& context);

}  // namespace rushlight::ops::ml
