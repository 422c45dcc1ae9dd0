// nf4fuse._C. arguments.h reads and checks what the ops are given.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdlib>

#include "arguments.h"
#include "backward_reader.h"
#include "delta_net_reader.h"
#include "dispatch.h"
#include "experts_reader.h"
#include "id_reader.h"
#include "packer.h"
#include "parallel.h"
#include "program_reader.h"
#include "quantizer.h"
#include "sampler_reader.h"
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
                const py::sequence& outs, int threads, bool winograd) {
  Reader reader;
  const Projection p = to_projection(reader, x, segments, rotary, outs);
  const Machine machine = to_machine(threads, winograd);
  py::gil_scoped_release release;
  project(p, machine);
}

void py_project_experts(py::handle x, py::handle stack, py::handle choices, py::handle out,
                        int threads, bool winograd) {
  Reader reader;
  const Grouped grouped = to_grouped(reader, x, stack, choices, out);
  const Machine machine = to_machine(threads, winograd);
  py::gil_scoped_release release;
  project_experts(grouped, machine);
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

void py_quantize(py::handle values, int blocksize, py::handle packed, py::handle absmax,
                 int threads) {
  Reader reader;
  Quantization job{reader.floats(values, "weight", 1), checked_blocksize(blocksize), nullptr,
                   nullptr};
  const int64_t count = job.values.shape[0];
  job.packed = const_cast<uint8_t*>(reader.array<uint8_t>(packed, "packed", (count + 1) / 2));
  job.absmax =
      const_cast<float*>(reader.array<float>(absmax, "absmax", ceil_div(count, blocksize)));
  const Machine machine = to_machine(threads, false);
  py::gil_scoped_release release;
  quantize(job, machine);
}

void py_attend(py::handle q, py::handle k, py::handle v, py::handle options, py::handle out,
               int threads) {
  Reader reader;
  Attention a = to_attention(reader, reader.floats(q, "q", 4), k, v, options);
  a.out = reader.output(out, 4);
  require(std::equal(a.q.shape, a.q.shape + 4, a.out.shape), "out", "does not match q");
  const Machine machine = to_machine(threads, false);
  py::gil_scoped_release release;
  attend({a}, machine);
}

void py_project_backward(py::handle x, py::handle prologue, const py::sequence& linears,
                         py::handle gradients, int threads, bool winograd) {
  Reader reader;
  std::list<std::vector<Lora>> loras;
  const auto backward = to_projection_backward(reader, x, prologue, linears, gradients, loras);
  const Machine machine = to_machine(threads, winograd);
  py::gil_scoped_release release;
  project_backward(backward, machine);
}

void py_mix_backward(py::handle x, py::handle op, py::handle routing, py::handle grad,
                     py::handle gradients, int threads, bool winograd) {
  Reader reader;
  const MixtureBackward backward = to_mixture_backward(reader, x, op, routing, grad, gradients);
  const Machine machine = to_machine(threads, winograd);
  py::gil_scoped_release release;
  mix_backward(backward, machine);
}

void py_norm_backward(py::handle x, py::handle norm, py::handle grad, py::handle out, int threads) {
  Reader reader;
  const Projection p = to_prologue(reader, x, norm);
  const Tensor given = reader.floats(grad, "a gradient", 3);
  require(std::equal(p.x.shape, p.x.shape + 3, given.shape), "a gradient", "has the wrong shape");
  const Tensor x_grad = output_like(reader, out, 3, p.x);
  const Machine machine = to_machine(threads, false);
  py::gil_scoped_release release;
  norm_backward(p, given, x_grad, machine);
}

void py_rotary_backward(py::handle grad, py::handle rotary, py::handle out, int threads) {
  Reader reader;
  const Tensor given = reader.floats(grad, "a gradient", 4);
  const Tensor turned = output_like(reader, out, 4, given);
  Projection p{};
  p.x.shape[0] = given.shape[0];
  p.x.shape[1] = given.shape[2];
  check_size(given.shape[0], given.shape[2], given.shape[3]);
  read_rotary(reader, rotary, p);
  require(p.cos.shape[2] <= given.shape[3] / 2, "cos", "does not fit a head");
  const Machine machine = to_machine(threads, false);
  py::gil_scoped_release release;
  rotary_backward(p, given, turned, machine);
}

void py_attend_backward(py::handle q, py::handle k, py::handle v, py::handle options,
                        py::handle sequences, py::handle grad, const py::tuple& outs, int threads) {
  Reader reader;
  AttentionBackward whole{
      to_attention(reader, reader.floats(q, "q", 4), k, v, options), {}, {}, {}};
  Attention& a = whole.forward;
  a.out = reader.floats(grad, "a gradient", 4);
  require(std::equal(a.q.shape, a.q.shape + 4, a.out.shape), "a gradient", "does not match q");
  require(a.q.shape[0] > 0 && a.q.shape[1] > 0 && a.q.shape[2] > 0 && a.q.shape[3] > 0, "q",
          "is empty");
  const Tensor by_query_head{nullptr, {}, {a.q.shape[0], a.q.shape[1], a.length, a.q.shape[3]}, {}};
  whole.q_grad = output_like(reader, py::object(outs[0]), 4, a.q);
  whole.k_grad = output_like(reader, py::object(outs[1]), 4, by_query_head);
  whole.v_grad = output_like(reader, py::object(outs[2]), 4, by_query_head);
  check_size(threads, a.length + 1, 8 * (a.q.shape[3] + kPageTokens));
  std::vector<AttentionBackward> problems{whole};
  if (!sequences.is_none()) problems = split_sequences(reader, whole, sequences);
  const Machine machine = to_machine(threads, false);
  py::gil_scoped_release release;
  attend_backward(problems, machine);
}

void py_recur_backward(py::handle rule, const py::sequence& inputs, py::handle starts,
                       py::handle grad, const py::sequence& outs, int threads) {
  Reader reader;
  const auto backward = to_delta_net_backward(reader, rule, inputs, starts, grad, outs);
  const Machine machine = to_machine(threads, false);
  py::gil_scoped_release release;
  recur_backward(backward.forward, backward.sequences, backward.grads, machine);
}

void py_run(const PreparedProgram& program, const py::tuple& inputs, const py::tuple& outputs,
            int threads, bool winograd) {
  program.run(inputs, outputs, to_machine(threads, winograd));
}

std::unique_ptr<PreparedScreen> py_screen(py::handle weight, py::handle bias, float softcap,
                                          int threads) {
  return std::make_unique<PreparedScreen>(weight, bias, softcap, to_machine(threads, false));
}

void py_bound(const PreparedScreen& screen, py::handle x, py::handle out, int threads) {
  screen.bound(x, out, to_machine(threads, false));
}

Tokens py_sample_screened(const PreparedScreen& screen, py::handle x, py::handle bounds,
                          const Words& words, int threads) {
  return screen.sample(x, bounds, words, to_machine(threads, false));
}

Tokens py_sample(py::handle logits, const Words& words, int threads) {
  Reader reader;
  return checked_sample(reader.floats(logits, "the logits", 3), nullptr, words,
                        to_machine(threads, false));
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
  module.def("project_experts", &nf4fuse::py_project_experts);
  module.def("dequantize", &nf4fuse::py_dequantize);
  module.def("quantize", &nf4fuse::py_quantize);
  module.def("attend", &nf4fuse::py_attend);
  module.def("project_backward", &nf4fuse::py_project_backward);
  module.def("mix_backward", &nf4fuse::py_mix_backward);
  module.def("norm_backward", &nf4fuse::py_norm_backward);
  module.def("rotary_backward", &nf4fuse::py_rotary_backward);
  module.def("attend_backward", &nf4fuse::py_attend_backward);
  module.def("recur_backward", &nf4fuse::py_recur_backward);
  pybind11::class_<nf4fuse::PreparedProgram>(module, "Program")
      .def(pybind11::init<pybind11::tuple, pybind11::tuple, pybind11::tuple>())
      .def("reread_pages", &nf4fuse::PreparedProgram::reread_pages)
      .def("run", &nf4fuse::py_run);
  pybind11::class_<nf4fuse::PreparedScreen>(module, "Screen")
      .def(pybind11::init(&nf4fuse::py_screen))
      .def("bound", &nf4fuse::py_bound)
      .def("sample", &nf4fuse::py_sample_screened);
  module.def("sample", &nf4fuse::py_sample);
  module.def("getenv", [](const char* name) -> const char* { return std::getenv(name); });
  module.def("snapshot", &nf4fuse::snapshot);
  module.def("matches", &nf4fuse::matches);
  module.def("layouts", &nf4fuse::layouts);
  module.def("placement", &nf4fuse::placement);
  using nf4fuse::Plan;
  pybind11::class_<Plan>(module, "Plan")
      .def(pybind11::init(&nf4fuse::py_plan))
      .def_readonly("order", &Plan::order)
      .def_readonly("starts", &Plan::starts)
      .def_property_readonly("padded_tokens", &nf4fuse::padded_tokens)
      .def("fill", &nf4fuse::py_fill);
  module.def("instruction_set", [] { return nf4fuse::chosen_kernels().name; });
  module.def("instruction_sets", &nf4fuse::instruction_sets);
  module.def("prefers_winograd", &nf4fuse::prefers_winograd);
}
