// Tells whether Python objects have changed, for bindings.cpp. It compares addresses only, since
// touching hundreds of values that no cache holds would take as long as a small model's block.
#pragma once

#include <pybind11/pybind11.h>

namespace nf4fuse {

namespace py = pybind11;

// Shows `see` each object's class, and then a dict's keys and values, until it gives false.
template <class See>
bool walk(const py::tuple& objects, const See& see) {
  for (const py::handle object : objects) {
    if (!see(reinterpret_cast<PyObject*>(Py_TYPE(object.ptr())))) return false;
    if (!PyDict_Check(object.ptr())) continue;
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(object.ptr(), &at, &key, &value);) {
      if (!see(key) || !see(value)) return false;
    }
  }
  return true;
}

inline py::list snapshot(const py::tuple& objects) {
  py::list seen;
  walk(objects, [&](PyObject* item) { return seen.append(py::handle(item)), true; });
  return seen;
}

inline bool matches(const py::tuple& objects, const py::list& snapshot) {
  PyObject **next = PySequence_Fast_ITEMS(snapshot.ptr()), **end = next + snapshot.size();
  return walk(objects, [&](PyObject* item) { return next != end && *next++ == item; }) &&
         next == end;
}

}  // namespace nf4fuse
