#include "rushlight/parity.h"

#include "python/binding/binding.h"
#include "rushlight/device.h"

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

// The package has reduced the suspect to one of these: values by name or in order, a path, a variant's options, or a
// runtime.
Suspect suspect_of(const py::object& given, const Model& model) {
  if (py::isinstance<py::dict>(given)) return Dump(to_feeds(given));
  if (py::isinstance<py::list>(given)) {
    std::vector<Value> outputs;
    for (const py::handle output : given) outputs.push_back(move_to(at::kCPU, to_value(output)));
    return Dump::of_outputs(model, outputs);
  }
  if (py::isinstance<py::str>(given)) return Dump::load(given.cast<std::filesystem::path>(), model);
  if (!py::isinstance<py::tuple>(given)) return runtime_of(given);
  auto [plan, device, precision, other] =
      given.cast<std::tuple<std::string, std::string, std::string, std::optional<Model>>>();
  return Variant{session_options(plan, device, precision), std::move(other)};
}

// A report keeps what it takes to try the suspect on a reproducer.
struct Investigation {
  Suspect suspect;
  Options options;
  Report report;

  std::optional<bool> save_reproducer(const std::filesystem::path& folder) {
    require(!report.culprits.empty(), "there is no culprit");
    run_interruptibly([&] { report.reproducer = write_reproducer(report.culprits[0], folder, suspect, options); });
    return report.reproducer->shows_fault;
  }
};

}  // namespace

void bind_parity(py::module_& module) {
  py::class_<Investigation>(module, "Report")
      .def("explain", [](const Investigation& self) { return to_str(self.report.explain()); })
      .def("to_json", [](const Investigation& self) { return self.report.to_json(); })
      .def("to_html", [](const Investigation& self) { return self.report.to_html(); })
      .def("save_reproducer", &Investigation::save_reproducer);
  const auto judge = [](const Registry& registry, const Model& model, const py::dict& inputs, const py::object& given,
                        Bounds atol, Bounds rtol, const std::string& allow, const std::array<std::string, 3>& subject) {
    const Feeds feeds = to_feeds(inputs, model.graph.inputs);
    Investigation result{
        suspect_of(given, model),
        {std::move(atol), std::move(rtol), &registry, {}, session_options("plain", "cpu", allow).precision}};
    run_interruptibly([&] { result.report = compare(model, feeds, result.suspect, result.options); });
    result.report.subject = {subject[0], subject[1], subject[2]};
    // Neither can be run again, and both may be large.
    const auto* variant = std::get_if<Variant>(&result.suspect);
    if (std::holds_alternative<Dump>(result.suspect) || (variant && variant->model)) result.suspect = Dump({});
    return result;
  };
  module.def("compare", judge, py::keep_alive<0, 1>());
}

}  // namespace rushlight::python
