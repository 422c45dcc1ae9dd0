// Copies a prompt's ids out of Python, for bindings.cpp. It runs no Python code, so nothing can
// change a prompt while it is read.
#pragma once

#include <pybind11/numpy.h>

#include <cstdint>
#include <cstring>

namespace nf4fuse {

namespace py = pybind11;

template <class T>
bool copy_array(py::handle prompt, int64_t length, int64_t largest, int64_t* out) {
  if (!py::isinstance<py::array_t<T>>(prompt)) return false;
  const auto array = py::reinterpret_borrow<py::array>(prompt);
  if (array.ndim() != 1 || array.shape(0) != length) return false;
  const char* data = static_cast<const char*>(array.data());
  for (int64_t i = 0, stride = array.strides(0); i < length; i++) {
    T id;
    std::memcpy(&id, data + i * stride, sizeof id);  // an array need not be aligned
    if (id < 0 || id > largest) return false;
    out[i] = id;
  }
  return true;
}

// It changes no reference count and sets no error. So other threads may call it, as long as the
// one that waits for them holds the GIL.
inline bool copy_list(PyObject* prompt, int64_t length, int64_t largest, int64_t* out) {
  if (!PyList_CheckExact(prompt) && !PyTuple_CheckExact(prompt)) return false;
  if (PySequence_Fast_GET_SIZE(prompt) != length) return false;
  PyObject** items = PySequence_Fast_ITEMS(prompt);
  for (int64_t i = 0; i < length; i++) {
    if (!PyLong_CheckExact(items[i])) return false;
    int overflow;
    out[i] = PyLong_AsLongLongAndOverflow(items[i], &overflow);  // -1 if it overflows
    if (out[i] < 0 || out[i] > largest) return false;
  }
  return true;
}

// False unless it is a list or tuple of plain ints, or a vector of a usual dtype, with exactly
// `length` ids from 0 to `largest`.
inline bool copy_ids(py::handle prompt, int64_t length, int64_t largest, int64_t* out) {
  return copy_list(prompt.ptr(), length, largest, out) ||
         copy_array<int64_t>(prompt, length, largest, out) ||
         copy_array<int32_t>(prompt, length, largest, out) ||
         copy_array<uint16_t>(prompt, length, largest, out);
}

}  // namespace nf4fuse
