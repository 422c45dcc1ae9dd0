// Turns the arguments of backends/backward.py into those of the backward passes, for bindings.cpp.
#pragma once

#include <list>

#include "arguments.h"
#include "backward.h"
#include "buffer.h"

namespace nf4fuse {
namespace {

Tensor output_like(Reader& reader, py::handle tensor, int ndim, const Tensor& like) {
  const Tensor out = reader.output(tensor, ndim);
  require(std::equal(like.shape, like.shape + ndim, out.shape), "a gradient",
          "has the wrong shape");
  return out;
}

// A Projection of only x, which has at least one value, and its prologue.
Projection to_prologue(Reader& reader, py::handle x, py::handle norm) {
  Projection p{};
  p.x = reader.floats(x, "x", 3);
  require(p.x.shape[0] > 0 && p.x.shape[1] > 0 && p.x.shape[2] > 0, "x", "is empty");
  check_size(p.x.shape[0], p.x.shape[1], p.x.shape[2]);
  p.norm = to_norm(reader, norm, p.x.shape[2]);
  return p;
}

// `loras` must live as long as the result.
ProjectionBackward to_projection_backward(Reader& reader, py::handle x, py::handle prologue,
                                          const py::sequence& linears, py::handle gradients,
                                          std::list<std::vector<Lora>>& loras) {
  const Fields steps(prologue), outs(gradients);
  ProjectionBackward backward{to_prologue(reader, x, steps["norm"]), {}, {}, {}};
  Projection& p = backward.forward;
  const int64_t B = p.x.shape[0], T = p.x.shape[1], K = p.x.shape[2];
  p.activation = to_activation(steps.get<std::string>("activation"));
  p.gate = reader.optional(steps["gate"], "gate", {B, T, K});
  require(p.activation == Activation::kNone ? !p.gate.data : !p.norm.weight.data, "the prologue",
          "must be a norm, an activation or a gate");
  if (!outs["x"].is_none()) {
    backward.x_grad = output_like(reader, outs["x"], 3, p.x);
    if (p.gate.data) backward.gate_grad = output_like(reader, outs["gate"], 3, p.x);
  }
  require(linears.size() > 0 && linears.size() <= kMaxSegments, "linears", "must be 1 to 6");
  const py::sequence lora_grads = outs["loras"];
  for (const py::handle linear : linears) {
    const Fields fields(linear);
    Segment& segment = p.segments[p.num_segments++];
    segment.weight = to_weight(reader, fields["weight"]);
    require(segment.weight.columns == K && K % 32 == 0, "x", "does not match the weight");
    const Tensor grad = reader.floats(fields["grad"], "a gradient", 3);
    require(has_shape(grad, {B, T, segment.weight.rows}), "a gradient", "has the wrong shape");
    segment.out = by_head(grad, 1);
    add_loras(reader, fields["loras"], loras.emplace_back(), segment);
    for (const Lora& lora : loras.back()) {
      const py::sequence pair = lora_grads[backward.loras.size()];
      backward.loras.push_back({output_like(reader, py::object(pair[0]), 2, lora.down),
                                output_like(reader, py::object(pair[1]), 2, lora.up)});
    }
  }
  return backward;
}

// The places where the runs of a flat batch begin, and where the last one ends.
std::vector<int64_t> to_starts(Reader& reader, py::handle tensor, int64_t end) {
  const Value value = reader.value(tensor, true);
  require(value.ndim == 1 && value.tensor.dtype == DType::kInt32, "starts", "are not int32");
  const auto* first = static_cast<const int32_t*>(value.tensor.data);
  const std::vector<int64_t> starts(first, first + value.tensor.shape[0]);
  require(!starts.empty() && starts.front() == 0 && starts.back() == end &&
              std::is_sorted(starts.begin(), starts.end()),
          "starts", "must rise from 0 to the count of tokens");
  return starts;
}

// Each sequence of a flat batch as a problem of its own.
std::vector<AttentionBackward> split_sequences(Reader& reader, const AttentionBackward& whole,
                                               py::handle sequences) {
  const Attention& all = whole.forward;
  const auto queries = to_starts(reader, Fields(sequences)["queries"], all.q.shape[2]);
  const auto keys = to_starts(reader, Fields(sequences)["keys"], all.length);
  require(queries.size() == keys.size(), "starts", "do not match");
  require(!all.mask.data && (!all.bias.data || all.bias.shape[2] == 1), "a flat batch",
          "takes only a bias by key");
  std::vector<AttentionBackward> problems(keys.size() - 1, whole);
  for (size_t i = 0; i < problems.size(); i++) {
    AttentionBackward& problem = problems[i];
    Attention& a = problem.forward;
    a.length = keys[i + 1] - keys[i];
    for (Tensor* t : {&a.q, &a.out, &problem.q_grad}) {
      *t = some_tokens(*t, queries[i], queries[i + 1] - queries[i]);
    }
    for (Tensor* t : {&a.k, &a.v, &problem.k_grad, &problem.v_grad}) {
      *t = some_tokens(*t, keys[i], a.length);
    }
    if (a.bias.data) {
      a.bias.data =
          static_cast<char*>(a.bias.data) + keys[i] * a.bias.stride[3] * size_of(a.bias.dtype);
    }
  }
  return problems;
}

}  // namespace
}  // namespace nf4fuse
