// Turns the descriptions of backends/ into the ops' arguments, for bindings.cpp.
// Python explains bad input to the user; the checks here are all that memory safety needs.
#pragma once

#include <unordered_map>

#include "attention.h"
#include "projection.h"
#include "reader.h"

namespace nf4fuse {
namespace {

// An object's attributes, by name.
class Fields {
 public:
  explicit Fields(py::handle object) : object_(py::reinterpret_borrow<py::object>(object)) {}
  std::string kind() const { return Py_TYPE(object_.ptr())->tp_name; }

  // `name` must be a literal: it is interned once, by its address.
  py::object operator[](const char* name) const {
    static std::unordered_map<const char*, Name> names;
    return names.try_emplace(name, name).first->second.of(object_);
  }

  template <class T>
  T get(const char* name) const {  // None is 0
    const py::object value = (*this)[name];
    return value.is_none() ? T{} : value.cast<T>();
  }

 private:
  py::object object_;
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

int checked_blocksize(int64_t size) {
  require(size >= 32 && size <= 4096 && !(size & (size - 1)), "blocksize",
          "is no power of two from 32 to 4096");
  return size;
}

Weight to_weight(Reader& reader, py::handle weight) {
  const Fields fields(weight);
  const py::object nested = fields["_nested"];
  Weight w{};
  std::tie(w.rows, w.columns) = fields.get<std::pair<int64_t, int64_t>>("shape");
  require(w.rows > 0 && w.columns > 0 && w.rows <= (int64_t{1} << 56) / w.columns, "weight",
          "has an impossible shape");
  const int64_t blocksize = checked_blocksize(fields.get<int64_t>("blocksize"));
  w.block_shift = __builtin_ctzll(blocksize);

  const int64_t count = w.rows * w.columns, blocks = (count + blocksize - 1) / blocksize;
  w.packed = reader.array<uint8_t>(fields["packed"], "packed", (count + 1) / 2);
  if (nested.is_none()) {
    w.absmax = reader.array<float>(fields["absmax"], "absmax", blocks);
  } else {
    const Fields scales(nested);
    w.scale_codes = reader.array<uint8_t>(fields["absmax"], "absmax", blocks);
    w.absmax = reader.array<float>(scales["absmax"], "nested absmax", (blocks + 255) / 256);
    w.scale_table = reader.array<float>(scales["table"], "nested table", 256);
    w.scale_offset = reader.array<float>(scales["offset"], "nested offset", 1);
  }
  return w;
}

Weight to_any_weight(Reader& reader, py::handle weight) {
  return (Reader::is_tensor(weight) ? to_dense_weight : to_weight)(reader, weight);
}

Norm to_norm(Reader& reader, py::handle norm, int64_t D) {
  if (norm.is_none()) return {};
  const Fields fields(norm);
  return {reader.optional(fields["weight"], "norm weight", {D}),
          reader.optional(fields["bias"], "norm bias", {D}),
          fields.get<float>("eps"),
          fields.get<float>("offset"),
          fields.get<bool>("centers"),
          fields.get<bool>("rounds_once")};
}

// Reads what does not depend on x. The segment's output gets its heads and their size.
Segment& add_segment(Reader& reader, py::handle segment, Projection& p) {
  require(p.num_segments < kMaxSegments, "segments", "must be 1 to 6");
  const Fields fields(segment);
  Segment& s = p.segments[p.num_segments++];
  s.weight = to_any_weight(reader, fields["weight"]);
  require(s.weight.columns == p.segments[0].weight.columns, "the layers",
          "have shapes that do not fit together");
  s.bias = reader.optional(fields["bias"], "bias", {s.weight.rows});
  const int64_t heads = s.out.shape[1] = fields.get<int64_t>("heads");
  const int64_t D = s.out.shape[3] = fields.get<int64_t>("head_dim");
  s.first_row = fields.get<int64_t>("first_row");
  s.run = fields.get<int64_t>("run");
  s.run_stride = fields.get<int64_t>("run_stride");
  s.rotates = fields.get<bool>("rotates");
  s.clip = fields.get<float>("clip");

  require(heads > 0 && D > 0 && s.run > 0 && heads % s.run == 0 && s.first_row >= 0 &&
              s.run_stride >= 0,
          "segment", "has an impossible layout");
  require(heads <= s.weight.rows / D, "segment", "ends past its weight");
  const __int128 end =
      s.first_row + __int128{heads / s.run - 1} * s.run_stride + __int128{s.run} * D;
  require(end <= s.weight.rows, "segment", "ends past its weight");
  const py::object norm = fields["norm"];
  const bool is_of_a_head = norm.is_none() || int64_t(py::len(Fields(norm)["weight"])) == D;
  s.norm = to_norm(reader, norm, is_of_a_head ? D : heads * D);
  return s;
}

Activation to_activation(const std::string& name) {
  if (name == "silu") return Activation::kSilu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "sigmoid") return Activation::kSigmoid;
  require(name.empty(), "the activation", "is unknown");
  return Activation::kNone;
}

// Reads them into `loras`, which must live as long as the segment.
void add_loras(Reader& reader, py::handle described, std::vector<Lora>& loras, Segment& segment) {
  for (const py::handle each : described) {
    const Fields fields(each);
    const Tensor down = reader.floats(fields["down"], "a LoRA", 2);
    const Tensor up = reader.floats(fields["up"], "a LoRA", 2);
    require(down.shape[1] == segment.weight.columns && up.shape[0] == segment.weight.rows &&
                down.shape[0] == up.shape[1] && up.shape[1] < 1 << 20,
            "a LoRA", "does not match its weight");
    require(down.shape[1] == 1 || down.stride[1] == 1, "a LoRA", "has no contiguous rows");
    Lora lora{down, up, fields.get<float>("gain"), fields.get<uint32_t>("threshold"), 0};
    if (lora.threshold) {
      const Value seed = reader.value(fields["seed"], true);
      require(seed.ndim == 1 && seed.tensor.dtype == DType::kInt32 && seed.tensor.shape[0] == 1,
              "a seed", "is not one int32");
      lora.seed = *static_cast<const uint32_t*>(seed.tensor.data);
    }
    loras.push_back(lora);
  }
  segment.loras = loras.data();
  segment.num_loras = loras.size();
}

void read_rotary(Reader& reader, py::handle rotary, Projection& p) {
  const Fields fields(rotary);
  set_rotary(p, reader.floats(fields["cos"], "cos", 3), reader.floats(fields["sin"], "sin", 3));
  p.interleaved = fields.get<bool>("interleaved");
}

Projection to_projection(Reader& reader, py::handle x, const py::sequence& segments,
                         py::handle rotary, const py::sequence& outs) {
  Projection p{};
  p.x = reader.floats(x, "x", 3);
  const int64_t B = p.x.shape[0], T = p.x.shape[1], K = p.x.shape[2];
  check_size(B, T, K);
  if (!rotary.is_none()) read_rotary(reader, rotary, p);
  require(segments.size() > 0, "segments", "must be 1 to 6");
  for (size_t i = 0; i < segments.size(); i++) {
    const py::object segment = segments[i], out = outs[i];
    Segment& s = add_segment(reader, segment, p);
    require(s.weight.columns == K, "x", "does not match the weight");
    check_rotary(p, s);
    s.addend = reader.optional(Fields(segment)["addend"], "addend", {B, T, s.weight.rows});
    const int64_t shape[] = {B, s.out.shape[1], T, s.out.shape[3]};
    s.out = reader.output(out, 4);
    require(std::equal(shape, shape + 4, s.out.shape), "out", "does not match x and its segment");
  }
  return p;
}

// The fields that attention has with pages and without.
void read_softmax(Reader& reader, const Fields& fields, int64_t heads, Attention& a) {
  a.scale = fields.get<float>("scale");
  a.window = fields.get<int32_t>("window");
  a.softcap = fields.get<float>("softcap");
  require(a.window >= 0, "window", "is negative");
  a.sinks = reader.optional(fields["sinks"], "sinks", {heads});
  if (const py::object slopes = fields["slopes"]; !slopes.is_none()) {
    a.slopes = reader.array<float>(slopes, "slopes", heads);
  }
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
                       py::handle options) {
  Attention a{};
  a.q = a.out = q;
  a.k = reader.floats(k, "k", 4);
  a.v = reader.floats(v, "v", 4);
  const int64_t *queries = a.q.shape, *keys = a.k.shape;
  const bool grouped = keys[1] > 0 && queries[1] % keys[1] == 0;
  require(keys[0] == queries[0] && grouped && keys[3] == queries[3], "k", "does not match q");
  require(std::equal(keys, keys + 4, a.v.shape), "v", "does not match k");

  const Fields fields(options);
  read_softmax(reader, fields, queries[1], a);
  a.length = fields.get<int64_t>("length");
  a.causal = fields.get<bool>("causal");
  a.mask = to_offsets(reader, fields["mask"], "mask", a, true);
  a.bias = to_offsets(reader, fields["bias"], "bias", a, false);
  a.masked_rows_attend_uniformly = fields.get<bool>("masked_rows_attend_uniformly");
  require(keys[2] < 1 << 30 && queries[1] * queries[2] < 1 << 30, "q or k", "is too long");
  require(a.length >= 0 && a.length <= keys[2], "length", "does not fit k");
  return a;
}

}  // namespace
}  // namespace nf4fuse
