// ai.onnx.ml: linear models and support vector machines.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/families.h"
#include "ops/ml/common.h"

namespace rushlight::ops {
namespace {

using namespace ml;

Tensor as_matrix(const Tensor& list, int64_t columns, std::string_view name) {
  require(columns > 0 && list.numel() > 0 && list.numel() % columns == 0,
          "'{}' has {} elements, which do not form rows of {}", name, list.numel(), columns);
  return list.view({-1, columns});
}

Tensor linear_scores(const Tensor& x, const Tensor& coefficients, const Tensor& intercepts) {
  const Tensor rows = feature_rows(x);
  const Tensor scores = at::linear(rows, as_matrix(coefficients, rows.size(1), "coefficients"));
  return intercepts.numel() == 0 ? scores : scores + intercepts;
}

// A single score is that of the second of two classes.
Tensor for_both_classes(const Tensor& scores) { return scores.size(1) == 1 ? at::cat({-scores, scores}, 1) : scores; }

Kernel linear_regressor(const Node& node) {
  return [coefficients = numbers_attr(node, {"coefficients"}), intercepts = numbers_attr(node, {"intercepts"}),
          targets = node.attr<int64_t>("targets"),
          transform = post_transform_of(node)](const Tensor& x, Context& context) {
    const Tensor scores = linear_scores(x, coefficients, intercepts);
    require(scores.size(1) == targets, "the coefficients do not fit {} targets", targets);
    return as_declared(transform_scores(scores, transform), context);
  };
}

Kernel linear_classifier(const Node& node) {
  return [coefficients = numbers_attr(node, {"coefficients"}), intercepts = numbers_attr(node, {"intercepts"}),
          labels = labels_of(node), transform = post_transform_of(node)](const Tensor& x, Context& context) {
    Tensor scores = linear_scores(x, coefficients, intercepts);
    if (labels.shape()[0] == 2) scores = for_both_classes(scores);
    require(scores.size(1) == labels.shape()[0], "the coefficients do not fit {} classes", labels.shape()[0]);
    return std::tuple(pick(labels, scores.argmax(1)), as_declared(transform_scores(scores, transform), context));
  };
}

class SvmKernel {
 public:
  explicit SvmKernel(const Node& node)
      : kind_(node.choice("kernel_type", {"LINEAR", "POLY", "RBF", "SIGMOID"})),
        parameters_(node.attr<Floats>("kernel_params", {})),
        vectors_(numbers_attr(node, {"support_vectors"})) {
    parameters_.resize(3);
  }

  bool has_vectors() const { return vectors_.numel() > 0; }

  // [rows, support vectors]
  Tensor operator()(const Tensor& x) const {
    const Tensor rows = feature_rows(x);
    const Tensor vectors = as_matrix(vectors_, rows.size(1), "support_vectors");
    const double gamma = parameters_[0];
    if (kind_ == 2) return (at::cdist(rows, vectors).square() * -gamma).exp();
    const Tensor products = at::linear(rows, vectors);
    if (kind_ == 0) return products;
    const Tensor shifted = products * gamma + parameters_[1];
    return kind_ == 1 ? shifted.pow(parameters_[2]) : shifted.tanh();
  }

 private:
  size_t kind_;
  Floats parameters_;
  Tensor vectors_;
};

Kernel svm_regressor(const Node& node) {
  return [kernel = SvmKernel(node), coefficients = numbers_attr(node, {"coefficients"}),
          rho = numbers_attr(node, {"rho"}), one_class = node.flag("one_class"),
          transform = post_transform_of(node)](const Tensor& x, Context& context) {
    const Tensor scores = linear_scores(kernel.has_vectors() ? kernel(x) : x, coefficients, rho);
    return as_declared(one_class ? (scores > 0).to(at::kDouble) * 2 - 1 : transform_scores(scores, transform), context);
  };
}

// Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng (2004). The iteration
// stops as early as that of libsvm, which these models come from.
void couple_probabilities(const double* pairwise, std::span<double> p) {
  const size_t classes = p.size();
  std::vector<Doubles> q(classes, Doubles(classes));
  for (size_t i = 0; i < classes; ++i) {
    for (size_t j = i + 1; j < classes; ++j) {
      const double wins = *pairwise++;
      q[i][i] += (1 - wins) * (1 - wins);
      q[j][j] += wins * wins;
      q[i][j] = q[j][i] = -wins * (1 - wins);
    }
  }
  std::ranges::fill(p, 1.0 / static_cast<double>(classes));
  const auto row = [&](size_t i) { return std::inner_product(p.begin(), p.end(), q[i].begin(), 0.0); };
  const auto residuals = [&] {
    Doubles rows(classes);
    for (size_t i = 0; i < classes; ++i) rows[i] = row(i);
    const double objective = std::inner_product(p.begin(), p.end(), rows.begin(), 0.0);
    for (double& value : rows) value = objective - value;
    return rows;
  };
  const auto is_small = [&](double residual) { return std::abs(residual) < 0.005 / static_cast<double>(classes); };
  for (size_t round = 0; round < std::max<size_t>(100, classes) && !std::ranges::all_of(residuals(), is_small);
       ++round) {
    for (size_t i = 0; i < classes; ++i) {
      const double step = residuals()[i] / q[i][i];
      p[i] += step;
      for (double& probability : p) probability /= 1 + step;
    }
  }
}

class SvmClassifier {
 public:
  explicit SvmClassifier(const Node& node)
      : kernel_(node),
        labels_(labels_of(node)),
        classes_(labels_.shape()[0]),
        coefficients_(numbers_attr(node, {"coefficients"})),
        rho_(numbers_attr(node, {"rho"})),
        slopes_(numbers_attr(node, {"prob_a"})),
        offsets_(numbers_attr(node, {"prob_b"})),
        transform_(post_transform_of(node)) {
    if (!kernel_.has_vectors()) return;
    // One classifier for each pair of classes, each a weighted sum over the vectors of those two.
    const auto counts = node.attr<Ints>("vectors_per_class");
    require(std::ssize(counts) == classes_ && classes_ > 1, "vectors_per_class needs one element for each class");
    for (const int64_t count : counts) element_count({count, classes_, classes_});
    const Tensors by_class =
        as_matrix(coefficients_, std::reduce(counts.begin(), counts.end()), "coefficients").split_with_sizes(counts, 1);
    Tensors pairs;
    for (size_t i = 0; i < counts.size(); ++i) {
      for (size_t j = i + 1; j < counts.size(); ++j) {
        Tensors parts;
        for (const int64_t count : counts) parts.push_back(at::zeros({count}, at::kDouble));
        parts[i] = by_class[i][static_cast<int64_t>(j) - 1];
        parts[j] = by_class[j][static_cast<int64_t>(i)];
        pairs.push_back(at::cat(parts));
      }
    }
    coefficients_ = at::cat(pairs);
  }

  std::tuple<Value, Tensor> operator()(const Tensor& x, Context& context) const {
    Tensor scores = linear_scores(kernel_.has_vectors() ? kernel_(x) : x, coefficients_, rho_);
    Tensor winners;
    if (kernel_.has_vectors()) {
      const Tensor pairs = at::triu_indices(classes_, classes_, 1, at::kLong);
      const Tensor votes =
          at::zeros({scores.size(0), classes_}, at::kLong)
              .scatter_add(1, at::where(scores > 0, pairs[0], pairs[1]), at::ones_like(scores, at::kLong));
      winners = votes.argmax(1);
      scores = slopes_.numel() > 0 ? probabilities(scores) : for_both_classes(scores);
    } else {
      if (classes_ == 2) scores = for_both_classes(scores);
      winners = scores.argmax(1);
    }
    return {pick(labels_, winners), as_declared(transform_scores(scores, transform_), context)};
  }

 private:
  Tensor probabilities(const Tensor& scores) const {
    constexpr double kLeast = 1e-7;
    const Tensor pairwise = (-(scores * slopes_ + offsets_)).sigmoid().clamp(kLeast, 1 - kLeast).contiguous();
    Tensor result = at::empty({scores.size(0), classes_}, at::kDouble);
    for (int64_t row = 0; row < scores.size(0); ++row) {
      couple_probabilities(pairwise[row].const_data_ptr<double>(),
                           {result[row].data_ptr<double>(), static_cast<size_t>(classes_)});
    }
    return result;
  }

  SvmKernel kernel_;
  Value labels_;
  int64_t classes_;
  Tensor coefficients_;
  Tensor rho_;
  Tensor slopes_;
  Tensor offsets_;
  PostTransform transform_;
};

}  // namespace

void add_ml_linear_ops(Registry& ops) {
  add(ops, "LinearClassifier", 1, linear_classifier);
  add(ops, "LinearRegressor", 1, linear_regressor);
  add(ops, "SVMClassifier", 1, [](const Node& node) -> Kernel { return SvmClassifier(node); });
  add(ops, "SVMRegressor", 1, svm_regressor);
}

}  // namespace rushlight::ops
