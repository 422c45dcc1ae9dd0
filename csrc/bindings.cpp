// nf4fuse._C. It takes the tuples of projection.py and scoring.py as they are. Python explains bad
// input to the user; the checks here are all that memory safety needs.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdlib>

#include "attention.h"
#include "dispatch.h"
#include "id_reader.h"
#include "packer.h"
#include "parallel.h"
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

Segment to_segment(Reader& reader, const Fields& fields, py::handle out, const Projection& p) {
  Segment s{};
  s.weight = to_weight(reader, fields[0]);
  const int64_t B = p.x.shape[0], T = p.x.shape[1], K = p.x.shape[2];
  if (s.weight.columns != K) {
    throw py::value_error("x must end in " + std::to_string(s.weight.columns) + " features, got " +
                          std::to_string(K));
  }
  s.bias = reader.optional(fields[1], "bias", {s.weight.rows});
  s.out = reader.output(out, 4);
  const auto heads = fields.get<int64_t>(2), D = fields.get<int64_t>(3);
  const int64_t shape[] = {B, heads, T, D};
  require(std::equal(shape, shape + 4, s.out.shape), "out", "does not match x and its segment");
  s.first_row = fields.get<int64_t>(4);
  s.run = fields.get<int64_t>(5);
  s.run_stride = fields.get<int64_t>(6);
  s.rotates = fields.get<bool>(7);
  s.addend = reader.optional(fields[8], "addend", {B, T, s.weight.rows});
  s.clip = fields.get<float>(9);
  if (!fields[10].is_none()) s.norm = to_norm(reader, {fields[10], "norm", 5}, D);

  require(heads > 0 && s.run > 0 && heads % s.run == 0 && s.first_row >= 0 && s.run_stride >= 0,
          "segment", "has an impossible layout");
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

const Kernels& chosen_kernels() {
  const char* forced = std::getenv("NF4FUSE_ISA");
  if (!forced || !*forced) return *supported_kernels().front();
  std::string known;
  for (const Kernels* kernels : supported_kernels()) {
    if (std::string(forced) == kernels->name) return *kernels;
    known += (known.empty() ? "" : ", ") + std::string(kernels->name);
  }
  throw py::value_error("NF4FUSE_ISA must be one that this CPU runs (" + known + "), got '" +
                        forced + "'");
}

Machine to_machine(int threads, bool winograd) {
  require(threads > 0, "threads", "must be positive");
  return {&chosen_kernels(), threads, winograd};
}

void py_project(py::handle x, const py::sequence& segments, py::handle rotary,
                const py::sequence& outs, int threads, bool winograd) {
  Reader reader;
  Projection p{};
  p.x = reader.floats(x, "x", 3);
  if (!rotary.is_none()) {
    const Fields fields(rotary, "rotary", 3);
    p.cos = to_table(reader, fields[0], "cos", p.x);
    p.sin = to_table(reader, fields[1], "sin", p.x);
    require(p.cos.shape[2] == p.sin.shape[2], "sin", "does not match cos");
    p.interleaved = fields.get<bool>(2);
  }
  const size_t count = segments.size();
  require(count >= 1 && count <= kMaxSegments, "segments", "must be 1 to 3");
  for (size_t i = 0; i < count; i++) {
    const py::object segment = segments[i], out = outs[i];
    p.segments[p.num_segments++] = to_segment(reader, {segment, "segment", 11}, out, p);
  }
  const Machine machine = to_machine(threads, winograd);
  py::gil_scoped_release release;
  project(p, machine);
}

void py_dequantize(py::handle stored, py::handle out, int threads) {
  Reader reader;
  const Weight weight = to_weight(reader, stored);
  const Tensor view = reader.output(out, 2);
  require(view.shape[0] == weight.rows && view.shape[1] == weight.columns, "out",
          "does not match the weight");
  const Machine machine = to_machine(threads, false);
  py::gil_scoped_release release;
  dequantize(weight, view, machine);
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

void py_attend(py::handle q, py::handle k, py::handle v, py::handle scoring, py::handle out,
               int threads) {
  Reader reader;
  Attention a{};
  a.q = reader.floats(q, "q", 4);
  a.k = reader.floats(k, "k", 4);
  a.v = reader.floats(v, "v", 4);
  a.out = reader.output(out, 4);
  const int64_t *queries = a.q.shape, *keys = a.k.shape;
  const bool grouped = keys[1] > 0 && queries[1] % keys[1] == 0;
  require(keys[0] == queries[0] && grouped && keys[3] == queries[3], "k", "does not match q");
  require(std::equal(keys, keys + 4, a.v.shape), "v", "does not match k");
  require(std::equal(queries, queries + 4, a.out.shape), "out", "does not match q");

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
  const Machine machine = to_machine(threads, false);
  py::gil_scoped_release release;
  attend(a, machine);
}

using Int64Array = py::array_t<int64_t, py::array::c_style | py::array::forcecast>;

Plan py_plan(const Int64Array& array, int64_t size, int64_t budget, int64_t multiple) {
  const auto from = [](int64_t low, int64_t n) { return low <= n && n <= kMaxPaddedTokens; };
  std::vector<int64_t> lengths(array.data(), array.data() + array.size());
  require(from(0, size) && from(0, budget) && from(1, multiple), "grouping", "is out of range");
  require(array.size() < kMaxPaddedTokens, "lengths", "are too many");
  for (const int64_t length : lengths) require(from(1, length), "a length", "is out of range");
  py::gil_scoped_release release;
  return make_plan(std::move(lengths), {size, budget, multiple});
}

// Ids go straight to their places. `convert(index)` gives a list for a prompt that cannot be read
// as it is, or raises the error that explains why.
py::tuple py_fill(const Plan& plan, const py::tuple& prompts, const py::function& convert,
                  int64_t largest, int64_t pad_id, bool left, int threads) {
  require(prompts.size() == plan.lengths.size(), "prompts", "do not match the plan");
  require(padded_tokens(plan) <= kMaxPaddedTokens, "the plan", "is too large");
  // One array for all would be fresh pages on every call, and any batch would keep it alive.
  py::tuple arrays(plan.rows.size());
  Places batches;
  for (size_t b = 0; b < plan.rows.size(); b++) {
    Int64Array array({int64_t{3}, plan.rows[b], plan.widths[b]});
    batches.push_back(array.mutable_data());
    arrays[b] = array;
  }
  const Places places = places_of_ids(plan, batches, left);
  std::vector<char> is_read(places.size());
  parallel_chunks(places.size(), kPromptsPerTask, threads, [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; i++) {
      PyObject* prompt = PyTuple_GET_ITEM(prompts.ptr(), i);
      is_read[i] = copy_list(prompt, plan.lengths[i], largest, places[i]);
    }
  });
  for (size_t i = 0; i < places.size(); i++) {
    if (is_read[i]) continue;
    const auto copy = [&](py::handle prompt) {
      return copy_ids(prompt, plan.lengths[i], largest, places[i]);
    };
    if (!copy(PyTuple_GET_ITEM(prompts.ptr(), i)) && !copy(convert(i))) {
      throw py::value_error("prompt " + std::to_string(i) + " changed while it was being packed");
    }
  }
  {
    py::gil_scoped_release release;
    fill_around_ids(plan, batches, left, pad_id, threads);
  }
  return arrays;
}

py::list instruction_sets() {
  py::list names;
  for (const Kernels* kernels : supported_kernels()) names.append(kernels->name);
  return names;
}

}  // namespace
}  // namespace nf4fuse

PYBIND11_MODULE(_C, module) {
  module.def("introduce", &nf4fuse::Reader::introduce);
  module.def("project", &nf4fuse::py_project);
  module.def("dequantize", &nf4fuse::py_dequantize);
  module.def("attend", &nf4fuse::py_attend);
  using nf4fuse::Plan;
  pybind11::class_<Plan>(module, "Plan")
      .def(pybind11::init(&nf4fuse::py_plan))
      .def_readonly("order", &Plan::order)
      .def_readonly("starts", &Plan::starts)
      .def_readonly("rows", &Plan::rows)
      .def_readonly("widths", &Plan::widths)
      .def_property_readonly("padded_tokens", &nf4fuse::padded_tokens)
      .def("fill", &nf4fuse::py_fill);
  module.def("instruction_set", [] { return nf4fuse::chosen_kernels().name; });
  module.def("instruction_sets", &nf4fuse::instruction_sets);
  module.def("has_spare_adders", &nf4fuse::has_spare_adders);
}
