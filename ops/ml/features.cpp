// ai.onnx.ml: encoding, scaling and selecting features.
#include <bit>
#include <cmath>
#include <unordered_map>

#include "ops/cast.h"
#include "ops/families.h"
#include "ops/ml/common.h"

namespace rushlight::ops {
namespace {

using namespace ml;

// Finds values in a list of strings, integers or reals. Among equal keys the last wins, and NaN finds NaN.
class Lookup {
 public:
  explicit Lookup(const Value& keys) {
    require(!keys.is_none(), "it has no list of keys");
    size_ = keys.shape()[0];
    by_string_ = keys.is_strings();
    int64_t position = 0;
    if (by_string_) {
      for (const std::string& key : keys.strings().items) strings_[key] = position++;
      return;
    }
    is_real_ = keys.tensor().is_floating_point();
    for (const int64_t key : codes(keys.tensor())) numbers_[key] = position++;
  }

  int64_t size() const { return size_; }

  // The position of each element; size() for one that is not in the list.
  Tensor operator()(const Value& x) const {
    Ints positions;
    const auto find = [&](const auto& table, const auto& key) {
      const auto found = table.find(key);
      positions.push_back(found == table.end() ? size_ : found->second);
    };
    if (by_string_) {
      for (const std::string& item : x.strings().items) find(strings_, item);
    } else {
      for (const int64_t code : codes(x.tensor())) find(numbers_, code);
    }
    return int_tensor(positions).view(x.shape());
  }

 private:
  Ints codes(const Tensor& x) const {
    if (!is_real_) return to_ints(x);
    Ints bits;
    for (const double value : to_doubles(x))
      bits.push_back(std::isnan(value) ? -1 : std::bit_cast<int64_t>(value + 0.0));
    return bits;
  }

  int64_t size_ = 0;
  bool by_string_ = false;
  bool is_real_ = false;
  std::unordered_map<std::string, int64_t> strings_;
  std::unordered_map<int64_t, int64_t> numbers_;
};

// Maps keys to values, and anything else to the node's default for the values' type.
class Translation {
 public:
  Translation(const Node& node, const Value& keys, const Value& values) : lookup_(keys) {
    require(!values.is_none() && values.shape() == keys.shape(), "it needs one value for each key");
    Value fallback = list_attr(node, {"default_tensor"});
    if (fallback.is_none() && values.is_strings()) fallback = string_list({node.attr<std::string>("default_string")});
    if (fallback.is_none()) {
      const bool is_real = values.tensor().is_floating_point();
      fallback = is_real ? double_tensor(Floats{node.attr<float>("default_float")})
                         : int_tensor({node.attr<int64_t>("default_int64")});
    }
    values_ = concatenate(std::array{values, cast(fallback, values.element_type())}, 0, false);
  }

  Value operator()(const Value& x) const { return pick(values_, lookup_(x)); }

 private:
  Lookup lookup_;
  Value values_;
};

Kernel both_ways(const Node& node, const Value& strings, const Value& integers) {
  return [encode = Translation(node, strings, integers), decode = Translation(node, integers, strings)](
             const Value& x) { return x.is_strings() ? encode(x) : decode(x); };
}

Kernel category_mapper(const Node& node) {
  return both_ways(node, list_attr(node, {"cats_strings"}), list_attr(node, {"cats_int64s"}));
}

Kernel label_encoder_1(const Node& node) {
  const auto& classes = node.attr<Names>("classes_strings");
  return both_ways(node, string_list(classes), at::arange(std::ssize(classes)));
}

Kernel label_encoder_2(const Node& node) {
  const auto list = [&](const std::string& role) {
    return list_attr(node, {role + "_tensor", role + "_strings", role + "_int64s", role + "_floats"});
  };
  return Translation(node, list("keys"), list("values"));
}

Kernel one_hot_encoder(const Node& node) {
  return [lookup = Lookup(list_attr(node, {"cats_strings", "cats_int64s"})), allows_unknown = node.flag("zeros")](
             const Value& x, Context& context) {
    const Tensor positions = lookup(x);
    require(allows_unknown || (positions < lookup.size()).all().item<bool>(), "the input holds an unknown category");
    return as_declared(positions.unsqueeze(-1) == at::arange(lookup.size()), context);
  };
}

Kernel dict_vectorizer(const Node& node) {
  return [lookup = Lookup(list_attr(node, {"string_vocabulary", "int64_vocabulary"}))](const Map& map) {
    return carried(Carry::kBits, map.values, [&](const Tensor& values) {
      const Tensor row = at::zeros({lookup.size() + 1}, values.options()).scatter(0, lookup(map.keys), values);
      return row.narrow(0, 0, lookup.size()).unsqueeze(0);
    });
  };
}

Kernel cast_map(const Node& node) {
  static constexpr std::array kTypes{ElementType::kFloat, ElementType::kString, ElementType::kInt64};
  return [type = kTypes[node.choice("cast_to", {"TO_FLOAT", "TO_STRING", "TO_INT64"})],
          sparse = node.choice("map_form", {"DENSE", "SPARSE"}) == 1,
          length = node.attr<int64_t>("max_map")](const Map& map) {
    const Tensor& keys = map.keys.tensor();
    require(!sparse || ((keys >= 0) & (keys < length)).all().item<bool>(), "a key is outside [0, max_map)");
    const Value values = concatenate(std::array{cast(map.values, type), cast(int_tensor({0}), type)}, 0, false);
    const Tensor positions =
        sparse ? at::full({length}, keys.numel(), at::kLong).scatter(0, keys, at::arange(keys.numel()))
               : keys.argsort();
    return pick(values, positions.unsqueeze(0));
  };
}

Kernel zip_map(const Node& node) {
  return [labels = labels_of(node)](const Tensor& x) {
    const Tensor rows = x.dim() == 1 ? x.unsqueeze(0) : x;
    require(rows.dim() == 2 && rows.size(1) == labels.shape()[0], "the input needs one column for each label");
    element_count({rows.size(0), sizeof(c10::TensorImpl)});  // The input may be a view that takes no memory.
    Sequence maps;
    for (const Tensor& row : rows.unbind()) maps.items.emplace_back(Map{labels, row});
    return maps;
  };
}

Tensor array_feature_extractor(const Tensor& x, const Tensor& indices) {
  require(x.dim() > 0, "the input must have rank 1 or more");
  return (x.dim() == 1 ? x.unsqueeze(0) : x).index_select(-1, wrap_indices(indices.flatten(), x.size(-1)));
}

Kernel binarizer(const Node& node) {
  return [threshold = node.attr<float>("threshold")](const Tensor& x) {
    return (x.to(at::kDouble) > threshold).to(x.scalar_type());
  };
}

// Each input is cut or padded to its stated width.
Kernel feature_vectorizer(const Node& node) {
  const auto widths = node.attr<Ints>("inputdimensions");
  require(widths.size() == node.inputs.size(), "inputdimensions needs one element for each input");
  for (const int64_t width : widths) element_count({width});
  return [widths](const Tensors& inputs, Context& context) {
    Tensors parts;
    for (const Tensor& input : inputs) {
      const Tensor rows = feature_rows(input);
      parts.push_back(pad_constant(rows, {0, widths[parts.size()] - rows.size(1)}));
    }
    return as_declared(at::cat(parts, 1), context);
  };
}

Tensor per_feature(const Tensor& list, const Tensor& x) {
  if (list.numel() == 1) return list.reshape({}).to(x.device());
  require(x.dim() > 0 && list.numel() == x.size(-1), "an attribute has {} elements, not 1 or one for each feature",
          list.numel());
  return list.to(x.device());
}

Kernel imputer(const Node& node) {
  const Value imputed = list_attr(node, {"imputed_value_floats", "imputed_value_int64s"});
  require(!imputed.is_none(), "it has no imputed values");
  return [imputed = imputed.tensor(), real = node.attr<float>("replaced_value_float"),
          integer = node.attr<int64_t>("replaced_value_int64")](const Tensor& x) {
    const Tensor missing =
        !x.is_floating_point() ? x.to(at::kLong) == integer : (std::isnan(real) ? x.isnan() : x == real);
    return at::where(missing, per_feature(imputed, x).to(x.scalar_type()), x);
  };
}

// MAX divides by the signed maximum. L1 and L2 are the usual norms, as in every producer of this operator.
Kernel normalizer(const Node& node) {
  return [norm = node.choice("norm", {"MAX", "L1", "L2"})](const Tensor& x, Context& context) {
    const Tensor rows = feature_rows(x);
    const Tensor divisor =
        norm == 0 ? rows.amax(1, true) : at::linalg_vector_norm(rows, static_cast<int64_t>(norm), 1, true);
    return as_declared((rows / divisor.masked_fill(divisor == 0, 1)).reshape(x.sizes()), context);
  };
}

Kernel scaler(const Node& node) {
  return [offset = double_tensor(node.attr<Floats>("offset", {0})),
          scale = double_tensor(node.attr<Floats>("scale", {1}))](const Tensor& x, Context& context) {
    return as_declared((x.to(at::kDouble) - per_feature(offset, x)) * per_feature(scale, x), context);
  };
}

}  // namespace

void add_ml_feature_ops(Registry& ops) {
  add(ops, "ArrayFeatureExtractor", 1, array_feature_extractor).carry(Carry::kBits);
  add(ops, "Binarizer", 1, binarizer);
  add(ops, "CastMap", 1, cast_map).depends_on(Dependence::kInputValues);
  add(ops, "CategoryMapper", 1, category_mapper);
  add(ops, "DictVectorizer", 1, dict_vectorizer);
  add(ops, "FeatureVectorizer", 1, feature_vectorizer);
  add(ops, "Imputer", 1, imputer);
  add(ops, "LabelEncoder", 1, label_encoder_1);
  add(ops, "LabelEncoder", 2, label_encoder_2);
  add(ops, "Normalizer", 1, normalizer);
  add(ops, "OneHotEncoder", 1, one_hot_encoder);
  add(ops, "Scaler", 1, scaler);
  add(ops, "ZipMap", 1, zip_map).depends_on(Dependence::kInputValues);
}

}  // namespace rushlight::ops
