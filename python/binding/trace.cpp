#include <ATen/ATen.h>

#include "python/binding/binding.h"
#include "rushlight/steps.h"
#include "support/text.h"

namespace rushlight::python {
namespace {

using namespace py::literals;
using trace::Argument;
using trace::Arguments;
using trace::Traced;
using trace::TracedList;
using trace::Tracer;

bool is_list(py::handle object) { return py::isinstance<py::list>(object) || py::isinstance<py::tuple>(object); }

Argument argument_of(py::handle object) {
  if (py::isinstance<Traced>(object)) return object.cast<Traced>();
  if (PyFloat_CheckExact(object.ptr())) return object.cast<double>();
  if (!is_list(object)) return to_value(object);
  if (py::len(object) == 0) return Ints{};
  const Value list = to_value(object, {Type::Kind::kTensor});
  return list.element_type() == ElementType::kDouble ? list.tensor().to(at::kFloat) : list;
}

// Both f(a, b) and f([a, b]), and a single value where several may be.
Arguments arguments_of(py::handle objects) {
  if (!is_list(objects)) return objects.is_none() ? Arguments{} : Arguments{argument_of(objects)};
  Arguments arguments;
  for (const py::handle object : objects) arguments.push_back(argument_of(object));
  return arguments;
}
Arguments sizes_of(const py::args& sizes) {
  return arguments_of(sizes.size() == 1 && is_list(sizes[0]) ? py::object(sizes[0]) : py::object(sizes));
}

trace::Setting setting_of(py::handle object) {
  if (py::isinstance<py::dict>(object)) {
    trace::Setting setting(0);
    setting.table.emplace();
    for (const auto& [key, item] : py::reinterpret_borrow<py::dict>(object))
      setting.table->emplace_back(to_value(key, {Type::Kind::kTensor}), to_value(item, {Type::Kind::kTensor}));
    return setting;
  }
  if (py::isinstance<py::str>(object) || py::isinstance<py::bytes>(object)) return object.cast<std::string>();
  if (py::isinstance<py::type>(object) || !(is_list(object) || py::hasattr(object, "__float__")))
    return to_element_type(object);
  const Value value = to_value(object, {Type::Kind::kTensor});
  if (value.is_strings() && is_list(object)) return value.strings().items;
  const bool is_integral = value.is_tensor() && (!value.tensor().is_floating_point() || value.tensor().numel() == 0);
  if (is_list(object)) return is_integral ? trace::Setting(to_ints(value.tensor())) : object.cast<Floats>();
  if (py::hasattr(object, "__len__")) return Attribute{Constant{.value = value}};
  return is_integral ? trace::Setting(to_int(value.tensor())) : to_double(value.tensor());
}

trace::Settings settings_of(const py::kwargs& given) {
  trace::Settings settings;
  for (const auto& [key, object] : given) settings.emplace(key.cast<std::string>(), setting_of(object));
  return settings;
}

trace::Index index_of(py::handle item) {
  if (item.is_none()) return trace::NewAxis{};
  if (item.is(py::ellipsis())) return trace::Ellipsis{};
  if (!py::isinstance<py::slice>(item)) return argument_of(item);
  const auto end = [&](const char* name) {
    return item.attr(name).is_none() ? std::optional<Argument>() : std::optional(argument_of(item.attr(name)));
  };
  return trace::Slice{end("start"), end("stop"), item.attr("step").cast<std::optional<int64_t>>().value_or(1)};
}

// A size is a number, a symbol or None.
Type type_of(py::handle dtype, const std::optional<std::vector<py::object>>& sizes) {
  Type type{Type::Kind::kTensor, to_element_type(dtype)};
  if (!sizes) return type;
  type.shape.emplace();
  for (const py::object& size : *sizes) {
    Dimension& dimension = type.shape->emplace_back();
    if (py::isinstance<py::str>(size)) dimension.symbol = size.cast<std::string>();
    if (py::isinstance<py::int_>(size) && size.cast<int64_t>() >= 0) dimension.size = size.cast<int64_t>();
  }
  return type;
}

TracedList results_of(Tracer tracer, py::handle results) {
  TracedList list;
  for (const Argument& result : arguments_of(results)) list.push_back(tracer.constant(result));
  return list;
}

py::object unpacked(const TracedList& list) {
  return list.size() == 1 ? py::cast(list[0]) : py::object(py::tuple(py::cast(list)));
}
Ints axes_of(py::handle axes) {
  return axes.is_none() ? Ints{} : is_list(axes) ? axes.cast<Ints>() : Ints{axes.cast<int64_t>()};
}

// A body gives its states, or a Step.
trace::Step step_of(const Tracer& tracer, const py::object& result) {
  if (!py::hasattr(result, "keep_going")) return {results_of(tracer, result)};
  return {results_of(tracer, result.attr("states")), results_of(tracer, result.attr("scanned")),
          result.attr("keep_going").cast<std::optional<Traced>>()};
}

void bind_traced(py::module_& module) {
  py::class_<Traced> traced(module, "Traced");
  using Binary = Traced (*)(const Argument&, const Argument&);
  for (const auto& [name, function] : std::initializer_list<std::pair<std::string, Binary>>{
           {"add", trace::operator+}, {"sub", trace::operator-}, {"mul", trace::operator*}, {"truediv", trace::operator/}, {"mod", trace::operator%},
           {"and", trace::operator&}, {"or", trace::operator|}, {"xor", trace::operator^}, {"eq", trace::operator==}, {"ne", trace::operator!=},
           {"lt", trace::operator<}, {"le", trace::operator<=}, {"gt", trace::operator>}, {"ge", trace::operator>=},
           {"matmul", [](const Argument& a, const Argument& b) {
    return trace::apply("MatMul", {a, b}); }},
           {"pow", [](const Argument& a, const Argument& b) {
    return trace::apply("Pow", {a, b}); }}}) {
    traced.def(text("__{}__", name).c_str(),
               [function](const Traced& a, py::handle b) { return function(a, argument_of(b)); });
    traced.def(text("__r{}__", name).c_str(),
               [function](const Traced& b, py::handle a) { return function(argument_of(a), b); });
  }
  for (const auto& [name, method] :
       {std::pair("sum", &Traced::sum), {"mean", &Traced::mean}, {"any", &Traced::any}, {"all", &Traced::all}})
    traced.def(
        name, [method](const Traced& x, py::handle axes, bool keep) { return (x.*method)(axes_of(axes), keep); },
        "axes"_a = py::none(), "keep"_a = false);
  for (const auto& [name, method] :
       {std::pair("reshape", &Traced::reshape), {"expand", &Traced::expand}, {"repeat", &Traced::repeat}})
    traced.def(name, [method](const Traced& x, const py::args& sizes) { return (x.*method)(sizes_of(sizes)); });
  // With these, NumPy leaves `array + traced` to us, and Python does not iterate by indexing without end.
  for (const char* name : {"__array_ufunc__", "__iter__"}) traced.attr(name) = py::none();
  traced.def_property_readonly("name", &Traced::name)
      .def_property_readonly("type", [](const Traced& x) { return describe(x.type()); })
      .def_property_readonly(
          "value", [](const Traced& x) { return py::module_::import("copy").attr("deepcopy")(to_python(x.value())); })
      .def_property_readonly("rank", &Traced::rank)
      .def_property_readonly("shape", &Traced::shape)
      .def("__repr__", [](const Traced& x) { return to_str(text("Traced({}: {})", x.name(), describe(x.type()))); })
      .def(
          "__bool__",
          [](const Traced&) -> bool { fail("Python's `if` would not be recorded; use Tracer.branch, or read .value"); })
      .def("__neg__", [](const Traced& x) { return -x; })
      .def("__invert__", [](const Traced& x) { return ~x; })
      .def("__abs__", &Traced::abs)
      .def("__getitem__",
           [](const Traced& x, const py::object& key) {
             std::vector<trace::Index> indices;
             for (const py::handle item :
                  py::isinstance<py::tuple>(key) ? py::tuple(key) : py::tuple(py::make_tuple(key)))
               indices.push_back(index_of(item));
             return x.index(indices);
           })
      .def("size", &Traced::size)
      .def("to", [](const Traced& x, py::handle dtype) { return x.to(to_element_type(dtype)); })
      .def("with_type", [](const Traced& x, py::handle dtype,
                           const std::vector<py::object>& sizes) { return x.with_type(type_of(dtype, sizes)); })
      .def("transpose", &Traced::transpose)
      .def("permute", &Traced::permute)
      .def("squeeze", &Traced::squeeze, "axis"_a = py::none())
      .def("unsqueeze", &Traced::unsqueeze)
      .def("softmax", &Traced::softmax, "axis"_a = -1)
      .def("argmax", &Traced::argmax, "axis"_a = -1, "keep"_a = false)
      .def("cumsum", &Traced::cumsum)
      .def("masked_fill", [](const Traced& x, py::handle mask, py::handle fill) {
        return x.masked_fill(argument_of(mask), argument_of(fill));
      });
  traced.attr("matmul") = traced.attr("__matmul__");
  traced.attr("pow") = traced.attr("__pow__");
}

void bind_tracer(py::module_& module) {
  const auto create = [](const Registry& registry, int64_t opset, bool verify) {
    return Tracer({.opset = opset, .verify = verify, .registry = &registry});
  };
  const auto input = [](Tracer& tracer, const std::string& name, py::handle example, py::handle dtype,
                        const std::optional<std::vector<py::object>>& shape) {
    require(!example.is_none() || !dtype.is_none(), "input '{}' needs an example or a dtype", name);
    if (example.is_none()) return tracer.input(name, type_of(dtype, shape));
    const Value value = to_value(example, dtype.is_none() ? Type{} : type_of(dtype, {}));
    return tracer.input(
        name, value,
        shape ? std::optional(type_of(py::int_(static_cast<int>(value.element_type())), shape)) : std::nullopt);
  };
  const auto loop = [](Tracer& tracer, py::handle trips, py::handle states, const py::function& body,
                       py::handle condition) {
    const auto step = [&](const Traced& index, const TracedList& before) {
      return step_of(tracer, body(index, *py::cast(before)));
    };
    return unpacked(tracer.loop(argument_of(trips), arguments_of(states), step, argument_of(condition)));
  };
  const auto scan = [](Tracer& tracer, py::handle states, py::handle sequences, const py::function& body) {
    const auto step = [&](const TracedList& before, const TracedList& items) {
      return step_of(tracer, body(*py::cast(before), *py::cast(items)));
    };
    return unpacked(tracer.scan(arguments_of(states), arguments_of(sequences), step));
  };
  const auto branch = [](Tracer& tracer, const Traced& condition, const py::function& if_true,
                         const py::function& if_false) {
    return unpacked(tracer.branch(
        condition, [&] { return results_of(tracer, if_true()); }, [&] { return results_of(tracer, if_false()); }));
  };
  const auto function = [](Tracer& tracer, const std::string& name, const py::function& body) {
    const auto call = tracer.function(
        name, [tracer, body](const TracedList& arguments) { return results_of(tracer, body(*py::cast(arguments))); });
    return py::cpp_function([call](const py::args& arguments) { return unpacked(call(arguments_of(arguments))); });
  };
  py::class_<Tracer> tracer(module, "Tracer");
  for (const auto& [name, method] : {std::pair("zeros", &Tracer::zeros), {"ones", &Tracer::ones}})
    tracer.def(
        name,
        [method](Tracer& self, py::handle sizes, py::handle dtype) {
          return (self.*method)(arguments_of(sizes), to_element_type(dtype));
        },
        "sizes"_a, "dtype"_a = "float");
  tracer.def(py::init(create))
      .def("input", input, "name"_a, "example"_a = py::none(), py::kw_only(), "dtype"_a = py::none(),
           "shape"_a = py::none())
      .def("constant", [](Tracer& self, py::handle value) { return self.constant(argument_of(value)); })
      .def("output", &Tracer::output)
      .def("import_domain", &Tracer::import)
      .def(
          "op",
          [](Tracer& self, const std::string& name, const py::args& arguments, size_t outputs,
             const py::kwargs& settings) {
            return unpacked(self.op(name, arguments_of(arguments), settings_of(settings), outputs));
          },
          "op"_a, "outputs"_a = 0)
      .def("loop", loop, "trips"_a, "states"_a, "body"_a, "condition"_a = true)
      .def("scan", scan)
      .def("branch", branch)
      .def("function", function)
      .def("_call", [](Tracer& self, const Model& model,
                       const py::args& arguments) { return unpacked(self.call(model, arguments_of(arguments))); })
      .def("model", &Tracer::model)
      .def("save", &Tracer::save);
}

}  // namespace

void bind_trace(py::module_& module) {
  bind_traced(module);
  bind_tracer(module);
  module.def(
      "cat", [](py::handle parts, int64_t axis) { return trace::cat(arguments_of(parts), axis); }, "parts"_a,
      "axis"_a = 0);
  module.def("where", [](py::handle condition, py::handle a, py::handle b) {
    return trace::where(argument_of(condition), argument_of(a), argument_of(b));
  });
  module.def("imagenet_input", trace::imagenet_input, "file"_a, "height"_a = 224, "width"_a = 224);
  module.def(
      "top_k",
      [](const Traced& logits, int64_t k, const Names& labels) {
        const trace::Ranking ranking = trace::top_k(logits, k, labels);
        return std::tuple(ranking.probabilities, ranking.indices, ranking.labels);
      },
      "logits"_a, "k"_a, "labels"_a = Names{});
  for (const auto& [name, tokenize] :
       {std::pair("gpt2_tokens", &trace::gpt2_tokens), {"bert_tokens", &trace::bert_tokens}}) {
    module.def(name, [tokenize](const Traced& texts, const std::filesystem::path& folder) {
      const trace::Tokens tokens = tokenize(texts, folder);
      return std::pair(tokens.ids, tokens.mask);
    });
  }
  module.def("gpt2_text", trace::gpt2_text);
}

}  // namespace rushlight::python
