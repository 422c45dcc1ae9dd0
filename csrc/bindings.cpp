// nf4fuse._C. Python has already explained bad input to the user; the checks here are the ones
// that memory safety needs. Tensors are DLPack capsules, which keep their memory alive.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <string>

#include "attention.h"
#include "dispatch.h"
#include "dlpack.h"
#include "projection.h"

namespace py = pybind11;

namespace nf4fuse {
namespace {

void require(bool condition, const char* name, const char* what) {
  if (!condition) throw py::value_error(std::string(name) + " " + what);
}

struct Opened {
  Tensor view;
  int64_t count;
  uint8_t code, bits;
};

// The dtype of the view is left to the caller.
Opened open(py::handle capsule, const char* name, int ndim) {
  require(PyCapsule_IsValid(capsule.ptr(), dlpack::kCapsuleName), name, "is no DLPack capsule");
  const auto& t =
      *static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsuleName));
  require(t.device_type == dlpack::kCpu || t.device_type == dlpack::kPinnedCuda ||
              t.device_type == dlpack::kPinnedRocm,
          name, "is not on the CPU");
  require(t.ndim == ndim && t.lanes == 1, name, "has the wrong number of dimensions");
  Opened opened{{}, 1, t.code, t.bits};
  for (int d = ndim - 1; d >= 0; d--) {
    opened.view.shape[d] = t.shape[d];
    opened.view.stride[d] = t.strides ? t.strides[d] : opened.count;
    opened.count *= t.shape[d];
  }
  require(t.data || opened.count == 0, name, "has no storage");
  opened.view.data = static_cast<char*>(t.data) + t.byte_offset;
  return opened;
}

Tensor float_tensor(py::handle capsule, const char* name, int ndim, bool or_bool = false) {
  Opened t = open(capsule, name, ndim);
  if (or_bool && t.code == dlpack::kBool && t.bits == 8) {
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

// None, or a tensor of exactly this shape.
Tensor optional_tensor(py::handle capsule, const char* name, std::initializer_list<int64_t> shape) {
  if (capsule.is_none()) return {};
  const Tensor t = float_tensor(capsule, name, shape.size());
  require(std::equal(shape.begin(), shape.end(), t.shape), name, "has the wrong shape");
  return t;
}

// A contiguous vector (or with ndim 0, a scalar) of exactly `count` bytes or floats.
template <class T>
const T* array(py::handle capsule, const char* name, int64_t count, int ndim = 1) {
  const Opened t = open(capsule, name, ndim);
  const uint8_t code = sizeof(T) == 1 ? dlpack::kUInt : dlpack::kFloat;
  require(t.code == code && t.bits == 8 * sizeof(T), name, "has the wrong dtype");
  require(t.count == count, name, "has the wrong size");
  require(count == 1 || t.view.stride[0] == 1, name, "is not contiguous");
  return static_cast<const T*>(t.view.data);
}

// (packed, absmax, rows, columns, blocksize, None or (nested absmax, table, offset))
Weight to_weight(const py::tuple& fields) {
  Weight w{};
  w.rows = fields[2].cast<int64_t>();
  w.columns = fields[3].cast<int64_t>();
  require(w.rows > 0 && w.columns > 0 && w.rows <= (int64_t{1} << 60) / w.columns, "weight",
          "has an impossible shape");
  const auto blocksize = fields[4].cast<int64_t>();
  require(blocksize >= 32 && blocksize <= 4096 && !(blocksize & (blocksize - 1)), "blocksize",
          "is no power of two from 32 to 4096");
  w.block_shift = __builtin_ctzll(blocksize);

  const int64_t count = w.rows * w.columns, blocks = (count + blocksize - 1) / blocksize;
  w.packed = array<uint8_t>(fields[0], "packed", (count + 1) / 2);
  if (fields[5].is_none()) {
    w.absmax = array<float>(fields[1], "absmax", blocks);
  } else {
    const auto nested = fields[5].cast<py::tuple>();
    w.scale_codes = array<uint8_t>(fields[1], "absmax", blocks);
    w.absmax = array<float>(nested[0], "nested absmax", (blocks + 255) / 256);
    w.scale_table = array<float>(nested[1], "nested table", 256);
    w.scale_offset = *array<float>(nested[2], "nested offset", 1, 0);
  }
  return w;
}

// (weight, bias or None, eps, offset, centers)
Norm to_norm(const py::tuple& fields, int64_t D) {
  return {optional_tensor(fields[0], "norm weight", {D}),
          optional_tensor(fields[1], "norm bias", {D}), fields[2].cast<float>(),
          fields[3].cast<float>(), fields[4].cast<bool>()};
}

// (weight, bias, out, first_row, run, run_stride, rotates, addend, clip, norm), with None for what
// is absent
Segment to_segment(const py::tuple& fields, const Projection& p) {
  Segment s{};
  s.weight = to_weight(fields[0].cast<py::tuple>());
  require(s.weight.columns == p.x.shape[2], "weight", "does not match x");
  s.bias = optional_tensor(fields[1], "bias", {s.weight.rows});
  s.out = float_tensor(fields[2], "out", 4);
  require(s.out.shape[0] == p.x.shape[0] && s.out.shape[2] == p.x.shape[1], "out",
          "does not match x");
  s.first_row = fields[3].cast<int64_t>();
  s.run = fields[4].cast<int64_t>();
  s.run_stride = fields[5].cast<int64_t>();
  s.rotates = fields[6].cast<bool>();
  s.addend = optional_tensor(fields[7], "addend", {p.x.shape[0], p.x.shape[1], s.weight.rows});
  if (!fields[8].is_none()) s.clip = fields[8].cast<float>();
  if (!fields[9].is_none()) s.norm = to_norm(fields[9].cast<py::tuple>(), s.out.shape[3]);

  const int64_t heads = s.out.shape[1], D = s.out.shape[3];
  require(heads > 0 && s.run > 0 && heads % s.run == 0 && s.first_row >= 0 && s.run_stride >= 0,
          "segment", "has an impossible layout");
  const __int128 end =
      s.first_row + __int128{heads / s.run - 1} * s.run_stride + __int128{s.run} * D;
  require(end <= s.weight.rows, "segment", "ends past its weight");
  require(!s.rotates || (p.cos.data && p.cos.shape[2] <= D / 2), "cos", "does not fit a head");
  return s;
}

Tensor to_table(py::handle capsule, const char* name, const Tensor& x) {
  Tensor table = float_tensor(capsule, name, 3);
  require((table.shape[0] == 1 || table.shape[0] == x.shape[0]) && table.shape[1] == x.shape[1],
          name, "does not match x");
  if (table.shape[0] == 1) table.stride[0] = 0;
  return table;
}

Machine to_machine(const std::string& isa, int threads, bool winograd) {
  require(threads > 0, "threads", "must be positive");
  for (const Kernels* kernels : supported_kernels()) {
    if (isa == kernels->name) return {kernels, threads, winograd};
  }
  throw py::value_error("this CPU cannot run the instruction set " + isa);
}

void py_project(py::handle x, const py::list& segments, py::handle cos, py::handle sin,
                bool interleaved, const std::string& isa, int threads, bool winograd) {
  Projection p{};
  p.x = float_tensor(x, "x", 3);
  if (!cos.is_none()) {
    p.cos = to_table(cos, "cos", p.x);
    p.sin = to_table(sin, "sin", p.x);
    require(p.cos.shape[2] == p.sin.shape[2], "sin", "does not match cos");
  }
  p.interleaved = interleaved;
  require(segments.size() >= 1 && segments.size() <= kMaxSegments, "segments", "must be 1 to 3");
  for (py::handle fields : segments) {
    p.segments[p.num_segments++] = to_segment(fields.cast<py::tuple>(), p);
  }
  const Machine machine = to_machine(isa, threads, winograd);
  py::gil_scoped_release release;
  project(p, machine);
}

void py_dequantize(const py::tuple& fields, py::handle out, const std::string& isa, int threads) {
  const Weight weight = to_weight(fields);
  const Tensor view = float_tensor(out, "out", 2);
  require(view.shape[0] == weight.rows && view.shape[1] == weight.columns, "out",
          "does not match the weight");
  const Machine machine = to_machine(isa, threads, false);
  py::gil_scoped_release release;
  dequantize(weight, view, machine);
}

// None, or a mask or a bias that broadcasts to [B, heads, T, S].
Tensor to_offsets(py::handle capsule, const char* name, const Attention& a, bool or_bool) {
  if (capsule.is_none()) return {};
  Tensor t = float_tensor(capsule, name, 4, or_bool);
  for (int d = 0; d < 4; d++) {
    const int64_t size = d < 3 ? a.q.shape[d] : a.k.shape[2];
    require(t.shape[d] == 1 || t.shape[d] == size, name, "does not broadcast to the scores");
    if (t.shape[d] == 1) t.stride[d] = 0;
    if (t.stride[d] == 0) t.shape[d] = 1;  // so that an expanded mask is scanned once
  }
  return t;
}

void py_attend(py::handle q, py::handle k, py::handle v, py::handle out, py::handle mask,
               py::handle bias, py::handle slopes, bool causal, int64_t window, float softcap,
               float scale, int64_t length, const std::string& isa, int threads) {
  Attention a{};
  a.q = float_tensor(q, "q", 4);
  a.k = float_tensor(k, "k", 4);
  a.v = float_tensor(v, "v", 4);
  a.out = float_tensor(out, "out", 4);
  const int64_t *queries = a.q.shape, *keys = a.k.shape;
  require(
      keys[0] == queries[0] && keys[1] > 0 && queries[1] % keys[1] == 0 && keys[3] == queries[3],
      "k", "does not match q");
  require(std::equal(keys, keys + 4, a.v.shape), "v", "does not match k");
  require(std::equal(queries, queries + 4, a.out.shape), "out", "does not match q");
  require(length >= 0 && length <= keys[2], "length", "does not fit k");
  require(window >= 0 && window <= int64_t{1} << 62, "window", "is impossible");
  a.mask = to_offsets(mask, "mask", a, true);
  a.bias = to_offsets(bias, "bias", a, false);
  if (!slopes.is_none()) a.slopes = array<float>(slopes, "slopes", queries[1]);
  a.length = length;
  a.causal = causal;
  a.window = window;
  a.softcap = softcap;
  a.scale = scale;
  const Machine machine = to_machine(isa, threads, false);
  py::gil_scoped_release release;
  attend(a, machine);
}

py::list instruction_sets() {
  py::list names;
  for (const Kernels* kernels : supported_kernels()) names.append(kernels->name);
  return names;
}

}  // namespace
}  // namespace nf4fuse

PYBIND11_MODULE(_C, module) {
  module.def("project", &nf4fuse::py_project);
  module.def("dequantize", &nf4fuse::py_dequantize);
  module.def("attend", &nf4fuse::py_attend);
  module.def("instruction_sets", &nf4fuse::instruction_sets);
  module.def("has_spare_adders", &nf4fuse::has_spare_adders);
}
