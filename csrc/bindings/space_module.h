// What the files of the enumerator's Python module share.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <span>

#include "bindings/require.h"

namespace py = pybind11;

namespace s4ext::bindings {

template <class T>
using Array = py::array_t<T, py::array::c_style>;

template <class T>
bool has_shape(const Array<T>& array, std::initializer_list<py::ssize_t> shape) {
  return std::ranges::equal(std::span(array.shape(), array.ndim()), shape);
}

void bind_plan(py::module_& module);

}  // namespace s4ext::bindings
