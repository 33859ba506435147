// Models, registries and sessions.
#include <unistd.h>

#include <algorithm>

#include <pybind11/numpy.h>

#include "python/binding/binding.h"
#include "rushlight/weights.h"
#include "support/text.h"

namespace rushlight::python {
namespace {

using namespace py::literals;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// As ONNX Runtime spells types.
std::string spell(const Type& type) {
  const std::string inner = type.inner.empty() ? "" : spell(type.inner[0]);
  switch (type.kind) {
    case Type::Kind::kTensor: return text("tensor({})", name_of(type.element));
    case Type::Kind::kSparseTensor: return text("sparse_tensor({})", name_of(type.element));
    case Type::Kind::kSequence: return text("seq({})", inner);
    case Type::Kind::kOptional: return text("optional({})", inner);
    case Type::Kind::kMap: return text("map({},{})", name_of(type.element), inner);
    default: return "";
  }
}

py::list shape_of(const ValueInfo& info) {
  py::list shape;
  for (const Dimension& dimension : info.type.shape.value_or(std::vector<Dimension>{}))
    shape.append(dimension.size >= 0        ? py::cast(*dimension.size)
                 : dimension.symbol.empty() ? py::object(py::none())
                                            : to_str(dimension.symbol));
  return shape;
}

// The function gets the inputs, and the node's attributes by keyword.
void add_operator(Registry& registry, const std::string& name, int64_t since, py::object given, bool as_torch) {
  const auto build = [function = hold(std::move(given)), as_torch](const Node& node) -> Kernel {
    const py::gil_scoped_acquire building;
    py::dict attributes;
    for (const auto& [key, attribute] : node.attributes) attributes[to_str(key)] = to_python(attribute);
    return [function, as_torch, keywords = hold(std::move(attributes))](Call& call) {
      const py::gil_scoped_acquire running;
      py::list inputs;
      for (size_t i = 0; i < call.input_count(); ++i) {
        // An input may be a weight, or be read again, so the function gets a copy to do with as it likes.
        const py::object input = to_python(call.input(i), as_torch);
        inputs.append(call.input(i).is_tensor() ? input.attr(as_torch ? "clone" : "copy")() : input);
      }
      const py::object result = (*function)(*inputs, ***keywords);
      const py::tuple outputs =
          py::isinstance<py::tuple>(result) ? py::tuple(result) : py::tuple(py::make_tuple(result));
      require(outputs.size() >= call.output_count(), "the function gave {} outputs, not {}", outputs.size(),
              call.output_count());
      for (size_t i = 0; i < call.output_count(); ++i) call.set(i, to_value(outputs[i]));
    };
  };
  registry.add(name, since, build)
      .depends_on(Dependence::kUnknown)
      .runs_on(as_torch ? Placement::kDevice : Placement::kHost);
}

bool holds_torch(py::handle object) {
  if (py::isinstance<py::list>(object)) return py::len(object) > 0 && holds_torch(object[py::int_(0)]);
  return is_torch_tensor(object);
}

// `stop` is no pointer, since pybind11 raises and drops an AttributeError each time it converts None to one.
py::list run(const Session& session, const std::optional<Names>& wanted, const py::dict& given,
             const std::optional<std::stop_source>& stop, bool record_gradients, const Names& given_away,
             const py::dict& into) {
  const std::vector<ValueInfo>& outputs = session.outputs();
  c10::SmallVector<size_t> positions;
  for (size_t i = 0; wanted && i < wanted->size(); ++i) {
    const auto found = std::ranges::find(outputs, (*wanted)[i], &ValueInfo::name);
    if (found == outputs.end())
      fail("the model has no output '{}'; it gives {}", (*wanted)[i],
           join(outputs, ", ", [](const ValueInfo& info) { return "'" + info.name + "'"; }));
    positions.push_back(static_cast<size_t>(found - outputs.begin()));
  }
  for (size_t i = 0; (!wanted || wanted->empty()) && i < outputs.size(); ++i) positions.push_back(i);

  Loans loans;
  Feeds feeds;
  bool as_torch = record_gradients;
  for (const auto& item : given) {
    const ValueInfo& input = session.input(item.first.cast<std::string_view>());
    as_torch |= !py::isinstance<py::array>(item.second) && holds_torch(item.second);
    const bool is_given = std::ranges::contains(given_away, input.name);
    feeds[input.name] = in_context([&] { return text("input '{}'", input.name); },
                                   [&] {
                                     const std::optional<Value> own =
                                         is_given ? to_writable(item.second) : std::nullopt;
                                     // Without loans an array is copied, so that a read-only one is never written to.
                                     return own ? *own : to_value(item.second, input.type, is_given ? nullptr : &loans);
                                   });
  }
  RunOptions options{.stop = stop ? stop->get_token() : std::stop_token{},
                     .record_gradients = record_gradients,
                     .given_away = given_away};
  for (const auto& [name, destination] : into) {
    const std::optional<Value> tensor = to_writable(destination);
    if (!tensor)
      fail("the destination of '{}' must be a tensor, or a contiguous array that can be written to",
           name.cast<std::string>());
    options.destinations[name.cast<std::string>()] = *tensor;
  }
  std::vector<Value> results;
  run_interruptibly([&] { results = session.run(feeds, options); });
  py::list converted(positions.size());
  for (size_t i = 0; i < positions.size(); ++i) {
    const std::string& name = outputs[positions[i]].name;
    converted[i] = options.destinations.contains(name) ? py::object(into[to_str(name)])
                                                       : to_python(results[positions[i]], as_torch);
  }
  return converted;
}

void bind_model(py::module_& module) {
  py::class_<Model>(module, "Model")
      .def_static(
          "load", [](const std::filesystem::path& path) { return Model::load(path); }, WithoutGil())
      .def_static("from_bytes", [](std::string_view bytes) { return Model::from_bytes(bytes); })
      .def("to_bytes", [](const Model& model) { return py::bytes(model.to_bytes()); })
      .def("save", &Model::save, WithoutGil())
      .def_readonly("files", &Model::files)
      .def_property_readonly("outputs", [](const Model& model) { return model.graph.outputs; })
      .def_readonly("producer_name", &Model::producer_name)
      .def_readonly("domain", &Model::domain)
      .def_readonly("version", &Model::version)
      .def_readonly("doc", &Model::doc)
      .def_readonly("metadata", &Model::metadata)
      .def_property_readonly("graph_name", [](const Model& model) { return model.graph.name; })
      .def("weights",
           [](const Model& model) {
             py::list weights;
             for (const Weight& weight : weights_of(model))
               weights.append(py::make_tuple(weight.name, to_python(weight.value.clone(), true), weight.is_learnt));
             return weights;
           })
      .def("with_weights_as_inputs", with_weights_as_inputs)
      .def("with_weights",
           [](const Model& model, const py::dict& values) { return with_weights(model, to_feeds(values)); })
      .def(py::pickle([](const Model& model) { return py::bytes(model.to_bytes()); },
                      [](const py::bytes& bytes) { return Model::from_bytes(bytes); }));
}

}  // namespace

void run_interruptibly(c10::function_ref<void()> work) {
  std::optional<py::error_already_set> raised;
  const Interruption interruption([&] {
    if (gettid() != getpid()) return false;  // Only the main thread runs handlers.
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) raised.emplace();
    return raised.has_value();
  });
  try {
    const py::gil_scoped_release released;
    work();
  } catch (const Error&) {
    if (!raised) throw;
  }
  if (raised) throw py::error_already_set(*raised);
}

SessionOptions session_options(const std::string& plan, const std::string& device, const std::string& precision) {
  static const std::map<std::string, Precision> kPrecisions{{"model", Precision::kModel},
                                                            {"f64", Precision::kFloat64},
                                                            {"f16", Precision::kFloat16},
                                                            {"bf16", Precision::kBFloat16},
                                                            {"tf32", Precision::kTF32}};
  require(plan == "fast" || plan == "plain", "the plan must be fast or plain, not '{}'", plan);
  require(kPrecisions.contains(precision), "the precision must be one of {}, not '{}'",
          join(std::views::keys(kPrecisions)), precision);
  return {plan == "fast" ? PlanKind::kFast : PlanKind::kPlain, at::Device(device), kPrecisions.at(precision)};
}

void bind_session(py::module_& module) {
  py::class_<ValueInfo>(module, "NodeArg")
      .def_readonly("name", &ValueInfo::name)
      .def_property_readonly("type", [](const ValueInfo& info) { return spell(info.type); })
      .def_property_readonly("shape", shape_of)
      .def("__repr__",
           [](const ValueInfo& info) { return to_str(text("NodeArg({}: {})", info.name, describe(info.type))); });
  bind_model(module);

  py::class_<Registry>(module, "Registry")
      .def(py::init([] { return standard_registry(); }))
      .def("copy", [](const Registry& registry) { return registry; })
      .def("add", add_operator)
      .def("load_library", &Registry::load_library);

  py::class_<std::stop_source>(module, "StopSource")
      .def(py::init())
      .def("request_stop", &std::stop_source::request_stop)
      .def("stop_requested", &std::stop_source::stop_requested);

  const auto create = [](Model& model, const Registry& registry, const std::string& plan, const std::string& device,
                         const std::string& precision, int threads, Names outputs, bool consume) {
    SessionOptions options = session_options(plan, device, precision);
    options.threads = threads;
    options.outputs = std::move(outputs);
    options.registry = &registry;
    const py::gil_scoped_release released;
    return Session(consume ? std::exchange(model, {}) : model, options);
  };
  py::class_<Session>(module, "Session")
      .def(py::init(create), "model"_a, "registry"_a, "plan"_a = "fast", "device"_a = "cpu", "precision"_a = "model",
           "threads"_a = 0, "outputs"_a = Names{}, "consume"_a = false, py::keep_alive<1, 3>())
      .def_property_readonly("inputs", &Session::inputs)
      .def_property_readonly("optional_inputs", &Session::optional_inputs)
      .def_property_readonly("outputs", &Session::outputs)
      .def_property_readonly("header", &Session::header)
      .def("run", run);
}

}  // namespace rushlight::python

PYBIND11_MODULE(_core, module) {
  using namespace rushlight;
  namespace py = pybind11;
  py::module_::import("torch");
  static const py::handle kError = py::exception<Error>(module, "Error", PyExc_RuntimeError).release();
  // NOLINTNEXTLINE(performance-unnecessary-value-param)
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      py::set_error(kError, python::to_str(error.what()));
    } catch (const c10::Error& error) {
      py::set_error(kError, python::to_str(cause_of(error)));
    }
  });
  module.attr("version") = RUSHLIGHT_VERSION;
  python::bind_session(module);
  python::bind_parity(module);
  python::bind_trace(module);
}
