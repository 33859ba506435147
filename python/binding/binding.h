// Values between Python and C++, and the parts of the module.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "rushlight/session.h"

namespace rushlight::python {

namespace py = pybind11;

/// The arrays whose memory some values use.
using Loans = std::vector<py::object>;

bool is_torch_tensor(py::handle object);
/// A NumPy array is copied, unless `loans` is there to keep it alive.
Value to_value(py::handle object, const Type& declared = {}, Loans* loans = nullptr);
/// A tensor in the memory of an array or a torch tensor. Nothing if that cannot be written to as it is.
std::optional<Value> to_writable(py::handle object);
Feeds to_feeds(const py::dict& values, const std::vector<ValueInfo>& declared = {});
/// An array shares the tensor's memory.
py::object to_python(const Value& value, bool as_torch = false);
py::object to_python(const Attribute& attribute);
/// Bytes that are not UTF-8 become U+FFFD.
py::str to_str(std::string_view bytes);
/// From a NumPy or torch dtype, or ONNX's name or number for it.
ElementType to_element_type(py::handle dtype);

/// An object that may be let go of without the GIL.
std::shared_ptr<py::object> hold(py::object object);

SessionOptions session_options(const std::string& plan, const std::string& device, const std::string& precision);

void bind_session(py::module_& module);
void bind_parity(py::module_& module);
void bind_trace(py::module_& module);

/// Calls `work` without the GIL. Python's signal handlers run meanwhile, and what one raises ends the work.
void run_interruptibly(c10::function_ref<void()> work);

}  // namespace rushlight::python
