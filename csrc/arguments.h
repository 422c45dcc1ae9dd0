// Turns the tuples of projection.py and scoring.py into the ops' arguments, for bindings.cpp.
// Python explains bad input to the user; the checks here are all that memory safety needs.
#pragma once

#include "attention.h"
#include "projection.h"
#include "reader.h"

namespace nf4fuse {
namespace {

// Quicker than pybind11's accessors, which matters at hundreds of calls a token.
class Fields {
 public:
  Fields(py::handle tuple, const char* name, Py_ssize_t size) : tuple_(tuple.ptr()) {
    require(PyTuple_Check(tuple_) && PyTuple_GET_SIZE(tuple_) == size, name, "has other fields");
  }
  py::handle operator[](int i) const { return PyTuple_GET_ITEM(tuple_, i); }
  template <class T>
  T get(int i) const {  // None is 0
    return (*this)[i].is_none() ? T{} : (*this)[i].cast<T>();
  }

 private:
  PyObject* tuple_;
};

Weight to_dense_weight(Reader& reader, py::handle tensor) {
  Weight w{};
  w.dense = reader.floats(tensor, "weight", 2);
  w.rows = w.dense.shape[0];
  w.columns = w.dense.shape[1];
  require(w.rows > 0 && w.columns > 0 && w.dense.stride[1] == 1, "weight",
          "has no contiguous rows");
  return w;
}

Weight to_weight(Reader& reader, py::handle weight) {
  static const Name kShape("shape"), kBlocksize("blocksize"), kPacked("packed");
  static const Name kAbsmax("absmax"), kNested("_nested");
  const py::object sizes = kShape.of(weight), nested = kNested.of(weight);
  const Fields shape(sizes, "shape", 2);
  Weight w{};
  w.rows = shape.get<int64_t>(0);
  w.columns = shape.get<int64_t>(1);
  require(w.rows > 0 && w.columns > 0 && w.rows <= (int64_t{1} << 56) / w.columns, "weight",
          "has an impossible shape");
  const auto blocksize = kBlocksize.of(weight).cast<int64_t>();
  require(blocksize >= 32 && blocksize <= 4096 && !(blocksize & (blocksize - 1)), "blocksize",
          "is no power of two from 32 to 4096");
  w.block_shift = __builtin_ctzll(blocksize);

  const int64_t count = w.rows * w.columns, blocks = (count + blocksize - 1) / blocksize;
  w.packed = reader.array<uint8_t>(kPacked.of(weight), "packed", (count + 1) / 2);
  if (nested.is_none()) {
    w.absmax = reader.array<float>(kAbsmax.of(weight), "absmax", blocks);
  } else {
    const Fields scales(nested, "nested scales", 3);
    w.scale_codes = reader.array<uint8_t>(kAbsmax.of(weight), "absmax", blocks);
    w.absmax = reader.array<float>(scales[0], "nested absmax", (blocks + 255) / 256);
    w.scale_table = reader.array<float>(scales[1], "nested table", 256);
    w.scale_offset = *reader.array<float>(scales[2], "nested offset", 1);
  }
  return w;
}

Norm to_norm(Reader& reader, const Fields& fields, int64_t D) {
  return {reader.optional(fields[0], "norm weight", {D}),
          reader.optional(fields[1], "norm bias", {D}), fields.get<float>(2), fields.get<float>(3),
          fields.get<bool>(4)};
}

Segment to_segment(Reader& reader, const Fields& fields, const Projection& p) {
  Segment s{};
  s.weight = (Reader::is_tensor(fields[0]) ? to_dense_weight : to_weight)(reader, fields[0]);
  const int64_t B = p.x.shape[0], T = p.x.shape[1], K = p.x.shape[2];
  if (s.weight.columns != K) {
    throw py::value_error("x must end in " + std::to_string(s.weight.columns) + " features, got " +
                          std::to_string(K));
  }
  s.bias = reader.optional(fields[1], "bias", {s.weight.rows});
  const auto heads = fields.get<int64_t>(2), D = fields.get<int64_t>(3);
  s.out = {nullptr, p.x.dtype, {B, heads, T, D}, {}};
  s.first_row = fields.get<int64_t>(4);
  s.run = fields.get<int64_t>(5);
  s.run_stride = fields.get<int64_t>(6);
  s.rotates = fields.get<bool>(7);
  s.addend = reader.optional(fields[8], "addend", {B, T, s.weight.rows});
  s.clip = fields.get<float>(9);
  if (!fields[10].is_none()) s.norm = to_norm(reader, {fields[10], "norm", 5}, D);

  require(heads > 0 && D > 0 && s.run > 0 && heads % s.run == 0 && s.first_row >= 0 &&
              s.run_stride >= 0,
          "segment", "has an impossible layout");
  require(heads <= s.weight.rows / D, "segment", "ends past its weight");
  const __int128 end =
      s.first_row + __int128{heads / s.run - 1} * s.run_stride + __int128{s.run} * D;
  require(end <= s.weight.rows, "segment", "ends past its weight");
  require(!s.rotates || (p.cos.data && p.cos.shape[2] <= D / 2) || B * T == 0, "cos",
          "does not fit a head");
  return s;
}

Tensor to_table(Reader& reader, py::handle tensor, const char* name, const Tensor& x) {
  Tensor table = reader.floats(tensor, name, 3);
  require((table.shape[0] == 1 || table.shape[0] == x.shape[0]) && table.shape[1] == x.shape[1],
          name, "does not match x");
  if (table.shape[0] == 1) table.stride[0] = 0;
  return table;
}

// Fills in all but the segments.
Projection to_projection(Reader& reader, const Tensor& x, py::handle rotary, py::handle prologue) {
  Projection p{};
  p.x = x;
  // An expanded tensor needs no memory for its size, but its converted copy does.
  if (1.0 * x.shape[0] * x.shape[1] * x.shape[2] > 0x1p56) throw std::bad_alloc();
  if (!rotary.is_none()) {
    const Fields fields(rotary, "rotary", 3);
    p.cos = to_table(reader, fields[0], "cos", x);
    p.sin = to_table(reader, fields[1], "sin", x);
    require(p.cos.shape[2] == p.sin.shape[2], "sin", "does not match cos");
    p.interleaved = fields.get<bool>(2);
  }
  if (!prologue.is_none()) {
    const Fields fields(prologue, "prologue", 3);
    p.norm.weight = reader.optional(fields[0], "norm weight", {x.shape[2]});
    p.norm.eps = fields.get<float>(1);
    p.gate = reader.optional(fields[2], "gate", {x.shape[0], x.shape[1], x.shape[2]});
  }
  return p;
}

// Its output has a shape, and no memory yet.
Segment& add_segment(Reader& reader, py::handle segment, Projection& p) {
  require(p.num_segments < kMaxSegments, "segments", "must be 1 to 3");
  return p.segments[p.num_segments++] = to_segment(reader, {segment, "segment", 11}, p);
}

void set_output(Segment& segment, const Tensor& out) {
  require(std::equal(out.shape, out.shape + 4, segment.out.shape), "out",
          "does not match x and its segment");
  segment.out = out;
}

// None, or a mask or a bias that broadcasts to [B, heads, T, S].
Tensor to_offsets(Reader& reader, py::handle tensor, const char* name, const Attention& a,
                  bool or_bool) {
  if (tensor.is_none()) return {};
  Tensor t = reader.floats(tensor, name, 4, or_bool);
  for (int d = 0; d < 4; d++) {
    const int64_t size = d < 3 ? a.q.shape[d] : a.k.shape[2];
    require(t.shape[d] == 1 || t.shape[d] == size, name, "does not broadcast to the scores");
    if (t.shape[d] == 1) t.stride[d] = 0;
    if (t.stride[d] == 0) t.shape[d] = 1;  // so that an expanded mask is scanned once
  }
  return t;
}

Attention to_attention(Reader& reader, const Tensor& q, py::handle k, py::handle v,
                       py::handle scoring) {
  Attention a{};
  a.q = a.out = q;
  a.k = reader.floats(k, "k", 4);
  a.v = reader.floats(v, "v", 4);
  const int64_t *queries = a.q.shape, *keys = a.k.shape;
  const bool grouped = keys[1] > 0 && queries[1] % keys[1] == 0;
  require(keys[0] == queries[0] && grouped && keys[3] == queries[3], "k", "does not match q");
  require(std::equal(keys, keys + 4, a.v.shape), "v", "does not match k");

  const Fields fields(scoring, "scoring", 9);
  a.scale = fields.get<float>(0);
  a.length = fields.get<int64_t>(1);
  a.causal = fields.get<bool>(2);
  a.mask = to_offsets(reader, fields[3], "mask", a, true);
  a.bias = to_offsets(reader, fields[4], "bias", a, false);
  if (!fields[5].is_none()) a.slopes = reader.array<float>(fields[5], "slopes", queries[1]);
  a.window = fields.get<int32_t>(6);
  a.softcap = fields.get<float>(7);
  a.averages = fields.get<bool>(8);
  require(keys[2] < 1 << 30 && queries[1] * queries[2] < 1 << 30, "q or k", "is too long");
  require(a.length >= 0 && a.length <= keys[2], "length", "does not fit k");
  return a;
}

}  // namespace
}  // namespace nf4fuse
