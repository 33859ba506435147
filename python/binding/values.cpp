#include <ATen/ATen.h>
#include <pybind11/numpy.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include "python/binding/binding.h"
#include "rushlight/memory.h"
#include "rushlight/value_files.h"
#include "support/text.h"

namespace rushlight::python {
namespace {

using enum ElementType;

// Indexed by ElementType. From bfloat16 on they are in ml_dtypes.
constexpr auto kNumpyNames = std::to_array<const char*>({"",
                                                         "float32",
                                                         "uint8",
                                                         "int8",
                                                         "uint16",
                                                         "int16",
                                                         "int32",
                                                         "int64",
                                                         "object",
                                                         "bool",
                                                         "float16",
                                                         "float64",
                                                         "uint32",
                                                         "uint64",
                                                         "complex64",
                                                         "complex128",
                                                         "bfloat16",
                                                         "float8_e4m3fn",
                                                         "float8_e4m3fnuz",
                                                         "float8_e5m2",
                                                         "float8_e5m2fnuz",
                                                         "uint4",
                                                         "int4",
                                                         "float4_e2m1fn",
                                                         "float8_e8m0fnu",
                                                         "uint2",
                                                         "int2",
                                                         "float6_e2m3fn",
                                                         "float6_e3m2fn"});

const std::vector<py::dtype>& numpy_dtypes() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<std::vector<py::dtype>> table;
  const auto make = [] {
    py::module_::import("ml_dtypes");
    std::vector<py::dtype> dtypes(1);
    for (const char* name : kNumpyNames | std::views::drop(1)) dtypes.emplace_back(name);
    return dtypes;
  };
  return table.call_once_and_store_result(make).get_stored();
}

ElementType element_type_of(const py::dtype& dtype) {
  const auto& dtypes = numpy_dtypes();
  for (size_t i = 1; i < dtypes.size(); ++i) {
    if (dtypes[i].normalized_num() == dtype.normalized_num()) return static_cast<ElementType>(i);
  }
  require(dtype.kind() == 'U' || dtype.kind() == 'S' || dtype.kind() == 'T', "ONNX has no type for NumPy's {}",
          py::str(dtype).cast<std::string>());
  return kString;
}

py::array as_array(py::handle object) { return py::module_::import("numpy").attr("asarray")(object); }

// ml_dtypes keeps only the low bits of a narrow integer, where rushlight extends its sign.
bool is_narrow_integer(at::ScalarType dtype) { return is_integer(dtype) && bit_width(dtype) < 8; }

constexpr const char* kOwnerName = "rushlight.tensor";

// The tensor that `to_array` made this array of, if that has room to grow. Otherwise undefined.
Tensor growing_tensor_of(const py::array& array) {
  const py::object base = array.base();
  if (!base || PyCapsule_IsValid(base.ptr(), kOwnerName) == 0) return {};
  const Tensor& tensor = *py::reinterpret_borrow<py::capsule>(base).get_pointer<Tensor>();
  bool is_same = has_room(tensor) && array.ndim() == tensor.dim() &&
                 element_type_of(array.dtype()) == rushlight::element_type_of(tensor.scalar_type());
  for (int64_t axis = 0; is_same && axis < tensor.dim(); ++axis)
    is_same =
        array.shape(axis) == tensor.size(axis) && array.strides(axis) == tensor.stride(axis) * tensor.element_size();
  return is_same ? tensor : Tensor{};
}

Value from_array(py::array array, Loans* loans) {
  if (Tensor growing = loans ? growing_tensor_of(array) : Tensor{}; growing.defined()) return growing;
  const ElementType type = element_type_of(array.dtype());
  const at::DimVector shape(array.shape(), array.shape() + array.ndim());
  if (type == kString) {
    Strings strings{.shape = {shape.begin(), shape.end()}};
    for (const py::handle item : array.attr("ravel")().attr("tolist")()) {
      require(py::isinstance<py::str>(item) || py::isinstance<py::bytes>(item),
              "an array of objects must hold strings");
      strings.items.push_back(item.cast<std::string>());
    }
    return strings;
  }
  constexpr int kUsable = int{py::array::c_style} | py::detail::npy_api::NPY_ARRAY_ALIGNED_;
  if ((array.flags() & kUsable) != kUsable || array.dtype().byteorder() == '>')
    array = array.attr("astype")(numpy_dtypes()[static_cast<size_t>(type)], "C");
  const at::ScalarType dtype = dtype_of(type);
  const bool is_byte = c10::elementSize(dtype) == 1 && (!loans || is_narrow_integer(dtype));
  Tensor tensor = at::from_blob(const_cast<void*>(array.data()), shape, is_byte ? at::kByte : dtype);
  if (is_narrow_integer(dtype)) return convert(tensor, dtype);
  if (!loans) return with_proper_bools(tensor.clone().view(dtype));
  loans->push_back(std::move(array));
  return tensor;
}

py::array to_array(const Tensor& given) {
  Tensor tensor = given.is_cpu() && !given.requires_grad() ? given : given.detach().cpu();
  const py::dtype& dtype = numpy_dtypes()[static_cast<size_t>(rushlight::element_type_of(tensor.scalar_type()))];
  if (is_narrow_integer(tensor.scalar_type()))
    tensor = tensor.view(at::kByte).bitwise_and((1 << bit_width(tensor.scalar_type())) - 1);
  std::vector<py::ssize_t> strides(tensor.strides().begin(), tensor.strides().end());
  for (py::ssize_t& stride : strides) stride *= tensor.element_size();
  const py::capsule owner(new Tensor(tensor), kOwnerName, [](void* held) { delete static_cast<Tensor*>(held); });
  return {dtype, tensor.sizes().vec(), std::move(strides), tensor.const_data_ptr(), owner};
}

bool holds_values(py::handle object) {
  const auto is_value = [](py::handle item) {
    return py::isinstance<py::array>(item) || py::isinstance<py::dict>(item) || is_torch_tensor(item);
  };
  return py::isinstance<py::list>(object) && (py::len(object) == 0 || is_value(object[py::int_(0)]));
}

}  // namespace

bool is_torch_tensor(py::handle object) { return THPVariable_Check(object.ptr()); }

Value to_value(py::handle object, const Type& declared, Loans* loans) {
  if (py::isinstance<py::array>(object)) return from_array(py::reinterpret_borrow<py::array>(object), loans);
  if (is_torch_tensor(object)) return THPVariable_Unpack(object.ptr()).resolve_conj().resolve_neg();
  if (object.is_none()) return {};
  const Type inner = declared.inner.empty() ? Type{} : declared.inner[0];
  if (declared.kind == Type::Kind::kOptional) return to_value(object, inner, loans);
  if (py::isinstance<py::dict>(object)) {
    const auto column = [&](const char* method, ElementType type) {
      return to_value(py::list(object.attr(method)()), {Type::Kind::kTensor, type});
    };
    const Value values = column("values", inner.element);
    const bool is_python_float = inner.element == kUndefined && values.element_type() == kDouble;
    return Map{column("keys", declared.element), is_python_float ? values.tensor().to(at::kFloat) : values};
  }
  if (declared.kind == Type::Kind::kSequence || (declared.kind == Type::Kind::kUnknown && holds_values(object))) {
    Sequence sequence;
    for (const py::handle item : object) sequence.items.push_back(to_value(item, inner, loans));
    return sequence;
  }
  // Python's own numbers and lists have no type yet, so they take the declared one.
  const py::array array = as_array(object);
  const Value value = from_array(
      declared.element == kString && array.size() == 0 ? py::array(array.attr("astype")("O")) : array, nullptr);
  const bool takes_type = value.is_tensor() && declared.element != kUndefined && declared.element != kString;
  return takes_type ? convert_exactly(value.tensor(), declared.element) : value;
}

std::optional<Value> to_writable(py::handle object) {
  if (is_torch_tensor(object)) return THPVariable_Unpack(object.ptr());
  if (!py::isinstance<py::array>(object) || !py::reinterpret_borrow<py::array>(object).writeable()) return std::nullopt;
  const auto array = py::reinterpret_borrow<py::array>(object);
  Loans loans;
  const Value value = from_array(array, &loans);
  if (!value.is_tensor() || (array.size() > 0 && value.tensor().const_data_ptr() != array.data())) return std::nullopt;
  const Tensor& x = value.tensor();
  // A result may keep this memory after the caller has dropped the array.
  return has_room(x) ? x : at::from_blob(x.data_ptr(), x.sizes(), [owner = hold(array)](void*) {}, x.options());
}

Feeds to_feeds(const py::dict& values, const std::vector<ValueInfo>& declared) {
  Feeds feeds;
  for (const auto& item : values) {
    const auto name = item.first.cast<std::string>();
    const auto found = std::ranges::find(declared, name, &ValueInfo::name);
    feeds[name] = in_context([&] { return text("'{}'", name); },
                             [&] { return to_value(item.second, found == declared.end() ? Type{} : found->type); });
  }
  return feeds;
}

py::object to_python(const Value& value, bool as_torch) {
  if (value.is_tensor())
    return as_torch ? py::reinterpret_steal<py::object>(THPVariable_Wrap(value.tensor())) : to_array(value.tensor());
  if (value.is_none()) return py::none();
  if (value.is_map()) {
    const auto column = [](const Value& side) { return to_python(side).attr("tolist")(); };
    return py::dict(py::module_::import("builtins").attr("zip")(column(value.map().keys), column(value.map().values)));
  }
  py::list items;
  if (value.is_sequence()) {
    for (const Value& item : value.sequence().items) items.append(to_python(item, as_torch));
    return items;
  }
  for (const std::string& item : value.strings().items) items.append(to_str(item));
  return py::module_::import("numpy").attr("array")(items, "O").attr("reshape")(value.strings().shape);
}

py::object to_python(const Attribute& attribute) {
  return std::visit(
      [&]<class T>(const T& value) -> py::object {
        if constexpr (std::is_same_v<T, Constant>) {
          return to_python(value.value).attr("copy")();
        } else if constexpr (std::is_same_v<T, std::string>) {
          return to_str(value);
        } else if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, Ints> || std::is_same_v<T, Floats> ||
                             std::is_same_v<T, Names>) {
          return py::cast(value);
        } else {
          fail("a Python operator cannot take the attribute {}", describe(attribute));
        }
      },
      attribute.value);
}

py::str to_str(std::string_view bytes) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size goes with it.
  return py::reinterpret_steal<py::str>(PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "replace"));
}

ElementType to_element_type(py::handle dtype) {
  if (THPDtype_Check(dtype.ptr()))
    return rushlight::element_type_of(reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type);
  if (py::isinstance<py::int_>(dtype)) return element_type_from_number(dtype.cast<int64_t>());
  const auto named = py::isinstance<py::str>(dtype) ? element_type_from_name(dtype.cast<std::string>()) : std::nullopt;
  numpy_dtypes();
  return named ? *named : element_type_of(py::dtype::from_args(py::reinterpret_borrow<py::object>(dtype)));
}

std::shared_ptr<py::object> hold(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

}  // namespace rushlight::python
