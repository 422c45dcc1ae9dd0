// Tells whether what a prepared op came from has changed. It compares addresses only, since
// touching hundreds of values that no cache holds would take as long as a small model's block.
#pragma once

#include "reader.h"

namespace nf4fuse {

inline bool is_among(PyObject* key, const py::tuple& keys) {
  for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(keys.ptr()); at++) {
    if (PyTuple_GET_ITEM(keys.ptr(), at) == key) return true;
  }
  return false;
}

// Shows `see` what each object holds, until it gives false: a dict's keys and values but for the
// ignored keys, a list's items, the attribute that a pair (owner, name) stands for, or else the
// class.
template <class See>
bool walk(const py::tuple& objects, const py::tuple& ignored, const See& see) {
  for (const py::handle handle : objects) {
    PyObject* object = handle.ptr();
    if (PyDict_Check(object)) {
      PyObject *key, *value;
      for (Py_ssize_t at = 0; PyDict_Next(object, &at, &key, &value);) {
        if (!is_among(key, ignored) && !(see(key) && see(value))) return false;
      }
    } else if (PyList_Check(object)) {
      for (Py_ssize_t at = 0; at < PyList_GET_SIZE(object); at++) {
        if (!see(PyList_GET_ITEM(object, at))) return false;
      }
    } else if (PyTuple_Check(object) && PyTuple_GET_SIZE(object) == 2) {
      const py::object value =
          py::getattr(PyTuple_GET_ITEM(object, 0), PyTuple_GET_ITEM(object, 1), py::none());
      if (!see(value.ptr())) return false;
    }
    // The class also marks where one object's items end.
    if (!see(reinterpret_cast<PyObject*>(Py_TYPE(object)))) return false;
  }
  return true;
}

inline py::list snapshot(const py::tuple& objects, const py::tuple& ignored) {
  py::list seen;
  walk(objects, ignored, [&](PyObject* item) { return seen.append(py::handle(item)), true; });
  return seen;
}

inline bool matches(const py::tuple& objects, const py::tuple& ignored, const py::list& snapshot) {
  Py_ssize_t next = 0;
  const auto is_next = [&](PyObject* item) {
    return next < PyList_GET_SIZE(snapshot.ptr()) &&
           PyList_GET_ITEM(snapshot.ptr(), next++) == item;
  };
  return walk(objects, ignored, is_next) && next == PyList_GET_SIZE(snapshot.ptr());
}

// Where tensors lie and how, and the sizes of their storages. `tensor.data = other` and
// `storage.resize_` change those, and no Python object.
inline py::bytes placement(const py::tuple& tensors, const py::tuple& storages) {
  static const Name kSize("nbytes");
  std::vector<int64_t> facts;
  facts.reserve(9 * tensors.size() + storages.size());
  for (const py::handle tensor : tensors) {
    const dlpack::Tensor t = Reader::describe(tensor, "a weight");
    facts.push_back(reinterpret_cast<intptr_t>(t.data) + t.byte_offset);
    facts.push_back(t.code << 8 | t.bits);
    facts.insert(facts.end(), t.shape, t.shape + t.ndim);
    if (t.strides) facts.insert(facts.end(), t.strides, t.strides + t.ndim);
  }
  for (const py::handle storage : storages) facts.push_back(kSize.call(storage).cast<int64_t>());
  return {reinterpret_cast<const char*>(facts.data()), facts.size() * sizeof(int64_t)};
}

// All that a Triton launch can depend on, besides the addresses and how many tokens a cache has.
// Empty if a tensor is lazily negated, since a kernel cannot read that as it lies.
inline py::bytes layouts(const py::tuple& tensors, const py::tuple& caches) {
  static const Name kIsNegated("is_neg");
  std::vector<int64_t> facts;
  for (const py::tuple* group : {&tensors, &caches}) {
    for (const py::handle tensor : *group) {
      const dlpack::Tensor t = Reader::describe(tensor, "an input");
      if (!t.strides || kIsNegated.call(tensor).cast<bool>()) return {};
      const int64_t alignment = (reinterpret_cast<uintptr_t>(t.data) + t.byte_offset) % 16;
      facts.insert(facts.end(), {alignment, t.device_type, t.device_id, t.code, t.bits, t.ndim});
      for (int d = 0; d < t.ndim; d++) {
        const bool grows = group == &caches && d == 2;
        facts.insert(facts.end(), {grows ? t.shape[d] > 1 : t.shape[d], t.strides[d]});
      }
    }
  }
  return {reinterpret_cast<const char*>(facts.data()), facts.size() * sizeof(int64_t)};
}

}  // namespace nf4fuse
