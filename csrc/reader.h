// Turns torch tensors into views, for bindings.cpp, with the checks that memory safety needs.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <string>
#include <vector>

#include "dlpack.h"
#include "program.h"
#include "require.h"

namespace nf4fuse {

namespace py = pybind11;

// An attribute's name, looked up at the speed of Python's own code. It lives for good.
class Name {
 public:
  explicit Name(const char* text) : name_(PyUnicode_InternFromString(text)) {}
  py::object of(py::handle object) const { return owned(PyObject_GetAttr(object.ptr(), name_)); }
  py::object call(py::handle object) const {
    return owned(PyObject_CallMethodNoArgs(object.ptr(), name_));
  }

 private:
  static py::object owned(PyObject* result) {
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }
  PyObject* name_;
};

// The memory of all that it has read stays alive as long as it does.
class Reader {
 public:
  Reader() { storages_.reserve(32); }

  // Call once, with the class torch.Tensor.
  static void introduce(py::handle tensor_class) {
    const py::object capsule = tensor_class.attr(dlpack::kExchangeAttribute);
    exchange_ = static_cast<const dlpack::Exchange*>(
        PyCapsule_GetPointer(capsule.ptr(), dlpack::kExchangeCapsule));
    if (!exchange_) throw py::error_already_set();
    while (exchange_ && exchange_->major != 1) exchange_ = exchange_->older;
    require(exchange_ && exchange_->describe, "this torch", "does not offer DLPack 1.x");
    tensor_class_ = reinterpret_cast<PyTypeObject*>(tensor_class.inc_ref().ptr());
  }

  static bool is_tensor(py::handle object) {
    return tensor_class_ && PyObject_TypeCheck(object.ptr(), tensor_class_);
  }

  // Of a tensor on any device. It points into the tensor, and so holds until that changes.
  static dlpack::Tensor describe(py::handle tensor, const char* name) {
    require(is_tensor(tensor), name, "is no tensor");
    dlpack::Tensor t;
    if (exchange_->describe(tensor.ptr(), &t)) throw py::error_already_set();
    return t;
  }

  Tensor floats(py::handle tensor, const char* name, int ndim, bool or_bool = false) {
    return typed(open(tensor, name, ndim, ndim, true), name, or_bool);
  }

  // None, or floats of exactly this shape.
  Tensor optional(py::handle tensor, const char* name, std::initializer_list<int64_t> shape) {
    if (tensor.is_none()) return {};
    const Tensor t = floats(tensor, name, shape.size());
    require(std::equal(shape.begin(), shape.end(), t.shape), name, "has the wrong shape");
    return t;
  }

  Tensor output(py::handle tensor, int ndim) {
    return typed(open(tensor, "out", ndim, ndim, false), "out", false);
  }

  // An input or an output of a program.
  Value value(py::handle tensor, bool is_input) {
    const char* name = is_input ? "an input" : "out";
    Opened t = open(tensor, name, is_input ? 1 : 3, is_input ? 3 : 4, is_input);
    if (!is_input || t.code != dlpack::kInt) return {typed(t, name, false), t.ndim};
    require(t.bits == 32, "indices", "are not int32");
    for (int64_t d = t.ndim - 1, size = 1; d >= 0 && t.count; size *= t.view.shape[d--]) {
      require(t.view.shape[d] == 1 || t.view.stride[d] == size, "indices", "are not contiguous");
    }
    t.view.dtype = DType::kInt32;
    return {t.view, t.ndim};
  }

  // Exactly `count` contiguous floats, or bytes. bitsandbytes holds its bytes in any dtype.
  template <class T>
  const T* array(py::handle tensor, const char* name, int64_t count) {
    const Opened t = open(tensor, name, 0, 2, true);
    require(sizeof(T) == 1 || (t.code == dlpack::kFloat && t.bits == 32), name, "is not float32");
    require(t.count * t.bits == count * int64_t{8 * sizeof(T)}, name, "has the wrong size");
    const int along = t.ndim == 2 && t.view.shape[0] == 1;
    require(t.count == 1 || (t.view.shape[along] == t.count && t.view.stride[along] == 1), name,
            "is not a contiguous vector");
    return static_cast<const T*>(t.view.data);
  }

 private:
  struct Opened {
    Tensor view;
    int ndim;
    int64_t count;
    uint8_t code, bits;
  };

  static Tensor typed(Opened t, const char* name, bool or_bool) {
    if (or_bool && t.code == dlpack::kBool) {
      t.view.dtype = DType::kBool;
    } else if (t.code == dlpack::kFloat && t.bits == 32) {
      t.view.dtype = DType::kFloat32;
    } else {
      require((t.code == dlpack::kFloat || t.code == dlpack::kBFloat) && t.bits == 16, name,
              "is not float32, bfloat16 or float16");
      t.view.dtype = t.code == dlpack::kFloat ? DType::kFloat16 : DType::kBFloat16;
    }
    return t.view;
  }

  Opened open(py::handle tensor, const char* name, int fewest, int most, bool is_input) {
    static const Name kIsNegated("is_neg"), kResolve("resolve_neg");
    require(is_tensor(tensor), name, "is no tensor");
    py::object resolved;
    if (kIsNegated.call(tensor).ptr() == Py_True) {  // a flag that DLPack has no place for
      require(is_input, name, "is a negated view");
      tensor = resolved = kResolve.call(tensor);
    }
    const dlpack::Tensor t = describe(tensor, name);
    require(t.device_type == dlpack::kCpu || t.device_type == dlpack::kPinnedCuda ||
                t.device_type == dlpack::kPinnedRocm,
            name, "is not on the CPU");
    require(fewest <= t.ndim && t.ndim <= most && t.lanes == 1, name,
            "has the wrong number of dimensions");

    Opened opened{{}, t.ndim, 1, t.code, t.bits};
    opened.view.data = static_cast<char*>(t.data) + t.byte_offset;
    int64_t extent = 1;
    for (int d = t.ndim - 1; d >= 0; d--) {
      opened.view.shape[d] = t.shape[d];
      opened.view.stride[d] = t.strides ? t.strides[d] : opened.count;
      opened.count *= t.shape[d];
      extent += (t.shape[d] - 1) * opened.view.stride[d];
    }
    if (opened.count) hold(tensor, name, opened.view.data, extent * (t.bits / 8));
    return opened;
  }

  // FSDP and offloading libraries shrink a storage, and leave the tensor's shape as it was.
  void hold(py::handle tensor, const char* name, const void* data, uint64_t bytes) {
    static const Name kStorage("untyped_storage"), kStart("data_ptr"), kSize("nbytes");
    const py::object& storage = storages_.emplace_back(kStorage.call(tensor));
    const auto start = kStart.call(storage).cast<uintptr_t>();
    const auto size = kSize.call(storage).cast<uint64_t>();
    const uint64_t offset = reinterpret_cast<uintptr_t>(data) - start;
    require(start && offset <= size && bytes <= size - offset, name,
            "does not fit its storage; was that freed?");
  }

  static inline const dlpack::Exchange* exchange_ = nullptr;
  static inline PyTypeObject* tensor_class_ = nullptr;
  std::vector<py::object> storages_;
};

}  // namespace nf4fuse
