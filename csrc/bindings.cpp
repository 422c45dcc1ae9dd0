// nf4fuse._C. arguments.h reads and checks what the ops are given.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdlib>

#include "arguments.h"
#include "block.h"
#include "dispatch.h"
#include "id_reader.h"
#include "packer.h"
#include "parallel.h"
#include "snapshot.h"

namespace nf4fuse {
namespace {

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
                const py::sequence& outs, py::handle prologue, int threads, bool winograd) {
  Reader reader;
  Projection p = to_projection(reader, reader.floats(x, "x", 3), rotary, prologue);
  require(segments.size() > 0, "segments", "must be 1 to 3");
  for (size_t i = 0; i < segments.size(); i++) {
    const py::object segment = segments[i], out = outs[i];
    set_output(add_segment(reader, segment, p), reader.output(out, 4));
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

void py_attend(py::handle q, py::handle k, py::handle v, py::handle scoring, py::handle out,
               int threads) {
  Reader reader;
  Attention a = to_attention(reader, reader.floats(q, "q", 4), k, v, scoring);
  a.out = reader.output(out, 4);
  require(std::equal(a.q.shape, a.q.shape + 4, a.out.shape), "out", "does not match q");
  const Machine machine = to_machine(threads, false);
  py::gil_scoped_release release;
  attend(a, machine);
}

// The shape of [B, heads, T, D] as [B, T, heads x D].
Tensor by_token(const Tensor& t) {
  return {nullptr, t.dtype, {t.shape[0], t.shape[2], t.shape[1] * t.shape[3]}, {}};
}

// Where a block writes its keys or its values: the cache's tokens from `start` on.
Tensor new_tokens(Tensor cache, int64_t start, int64_t count) {
  require(0 <= start && start <= cache.shape[2] - count, "the cache", "has no room");
  cache.data = static_cast<char*>(cache.data) + start * cache.stride[2] * size_of(cache.dtype);
  cache.shape[2] = count;
  return cache;
}

void py_run_block(py::handle x, py::handle block, py::handle rotary, py::handle k, py::handle v,
                  int64_t start, py::handle scoring, py::handle out, int threads, bool winograd) {
  Reader reader;
  const Fields parts(block, "block", 9);
  const Tensor input = reader.floats(x, "x", 3);
  const py::none none;
  DecoderBlock b{};
  b.qkv = to_projection(reader, input, rotary, parts[0]);
  b.qkv.cos.shape[2] = b.qkv.sin.shape[2] /= 2;
  for (const int part : {1, 2, 3}) add_segment(reader, parts[part], b.qkv);
  b.attention = to_attention(reader, b.qkv.segments[0].out, k, v, scoring);
  set_output(b.qkv.segments[1], new_tokens(b.attention.k, start, input.shape[1]));
  set_output(b.qkv.segments[2], new_tokens(b.attention.v, start, input.shape[1]));

  const auto is_like = [](const Segment& s, int64_t width) {
    return s.out.shape[1] == 1 && s.out.shape[3] == width && s.first_row == 0;
  };
  b.out = to_projection(reader, by_token(b.attention.out), none, none);
  const Segment& h = add_segment(reader, parts[4], b.out);
  b.gate_up = to_projection(reader, by_token(h.out), none, parts[5]);
  const Segment& gate = add_segment(reader, parts[6], b.gate_up);
  const Segment& up = add_segment(reader, parts[7], b.gate_up);
  b.down = to_projection(reader, by_token(up.out), none, none);
  Segment& y = add_segment(reader, parts[8], b.down);
  set_output(y, reader.output(out, 4));
  require(is_like(h, input.shape[2]) && is_like(y, input.shape[2]) &&
              by_token(gate.out).shape[2] == b.down.x.shape[2],
          "the block", "has layers whose shapes do not fit together");

  const Machine machine = to_machine(threads, winograd);
  py::gil_scoped_release release;
  run_block(b, machine);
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
  module.def("use_pool", [](uintptr_t at) { nf4fuse::pool = reinterpret_cast<nf4fuse::Pool>(at); });
  module.def("project", &nf4fuse::py_project);
  module.def("dequantize", &nf4fuse::py_dequantize);
  module.def("attend", &nf4fuse::py_attend);
  module.def("run_block", &nf4fuse::py_run_block);
  module.def("snapshot", &nf4fuse::snapshot);
  module.def("matches", &nf4fuse::matches);
  using nf4fuse::Plan;
  pybind11::class_<Plan>(module, "Plan")
      .def(pybind11::init(&nf4fuse::py_plan))
      .def_readonly("order", &Plan::order)
      .def_readonly("starts", &Plan::starts)
      .def_property_readonly("padded_tokens", &nf4fuse::padded_tokens)
      .def("fill", &nf4fuse::py_fill);
  module.def("instruction_set", [] { return nf4fuse::chosen_kernels().name; });
  module.def("instruction_sets", &nf4fuse::instruction_sets);
  module.def("has_spare_adders", &nf4fuse::has_spare_adders);
}
