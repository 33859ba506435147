#include "rushlight/parity.h"

#include "python/binding/binding.h"

namespace rushlight::python {
namespace {

using namespace parity;
using Bounds = std::map<std::string, double>;

Runtime runtime_of(py::object given) {
  return [function = hold(std::move(given))](const Model& model, const Feeds& feeds) {
    const py::gil_scoped_acquire gil;
    py::dict inputs;
    for (const auto& [name, value] : feeds)
      inputs[to_str(name)] = value.is_tensor() ? to_python(value).attr("copy")() : to_python(value);
    std::vector<Value> outputs;
    for (const py::handle output : (*function)(py::bytes(model.to_bytes()), inputs))
      outputs.push_back(to_value(output));
    return outputs;
  };
}

// The package has reduced the suspect to one of these: values, a path, a variant's options, or a runtime.
Suspect suspect_of(const py::object& given, const Model& model) {
  if (py::isinstance<py::dict>(given)) return Dump(to_feeds(given));
  if (py::isinstance<py::str>(given)) return Dump::load(given.cast<std::filesystem::path>(), model);
  if (!py::isinstance<py::tuple>(given)) return runtime_of(given);
  auto [plan, device, precision, other] =
      given.cast<std::tuple<std::string, std::string, std::string, std::optional<Model>>>();
  return Variant{session_options(plan, device, precision), std::move(other)};
}

}  // namespace

void bind_parity(py::module_& module) {
  py::class_<Report>(module, "Report")
      .def("explain", [](const Report& report) { return to_str(report.explain()); })
      .def("to_json", &Report::to_json)
      .def("to_html", &Report::to_html)
      .def("save_reproducer", [](const Report& report, const std::filesystem::path& folder) {
        require(!report.culprits.empty(), "there is no culprit");
        report.culprits[0].save_reproducer(folder);
      });
  const auto judge = [](const Registry& registry, const Model& model, const py::dict& inputs, const py::object& given,
                        Bounds atol, Bounds rtol) {
    const Feeds feeds = to_feeds(inputs, model.graph.inputs);
    const Suspect suspect = suspect_of(given, model);
    std::optional<Report> report;
    run_interruptibly([&] { report = compare(model, feeds, suspect, {std::move(atol), std::move(rtol), &registry}); });
    return *std::move(report);
  };
  module.def("compare", judge, py::keep_alive<0, 1>());
}

}  // namespace rushlight::python
