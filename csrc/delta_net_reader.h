// Turns the descriptions of backends/delta_net.py into the arguments of delta_net.h.
#pragma once

#include "backward_reader.h"
#include "delta_net.h"

namespace nf4fuse {
namespace {

// Its weights and sizes.
DeltaNet to_delta_net(Reader& reader, py::handle rule) {
  const Fields fields(rule);
  DeltaNet op{};
  op.filters = reader.floats(fields["filters"], "filters", 3);
  op.log_rates = reader.floats(fields["log_rates"], "log_rates", 1);
  op.heads = op.log_rates.shape[0];
  op.step_bias = reader.floats(fields["step_bias"], "step_bias", 1);
  op.key_heads = fields.get<int32_t>("key_heads");
  op.key_dim = fields.get<int32_t>("key_dim");
  op.value_dim = fields.get<int32_t>("value_dim");
  const auto fits = [](int64_t size) { return 0 < size && size < 1 << 20; };
  require(fits(op.key_heads) && fits(op.heads) && fits(op.key_dim) && fits(op.value_dim) &&
              op.heads % op.key_heads == 0 && op.step_bias.shape[0] == op.heads,
          "a DeltaNet", "has impossible heads");
  const int64_t channels = 2 * op.key_heads * op.key_dim + op.heads * op.value_dim;
  require(has_shape(op.filters, {channels, 1}) && fits(op.filters.shape[2]), "filters",
          "do not match the heads");
  return op;
}

void read_state_pages(Reader& reader, const Fields& pages, DeltaNet& op) {
  const Tensor matrices = reader.output(pages["matrices"], 4), log = reader.output(pages["log"], 3);
  const int64_t count = matrices.shape[0], rows = op.filters.shape[2] - 1 + kLoggedTokens;
  const bool is_contiguous = matrices.stride[3] == 1 && matrices.stride[2] == op.value_dim;
  require(count > 0 && has_shape(matrices, {count, op.heads, op.key_dim, op.value_dim}) &&
              has_shape(log, {count, rows, op.filters.shape[0] + 2 * op.heads}) &&
              matrices.dtype == DType::kFloat32 && is_contiguous,
          "the states", "do not match their DeltaNet");
  op.matrices = matrices;
  op.log = log;
}

struct DeltaNetBackward {
  DeltaNet forward;
  Vector<Recurrence> sequences;
  Tensor grads[kDeltaInputs];
};

DeltaNetBackward to_delta_net_backward(Reader& reader, py::handle rule, const py::sequence& inputs,
                                       py::handle starts, py::handle grad,
                                       const py::sequence& outs) {
  DeltaNetBackward backward{to_delta_net(reader, rule), {}, {}};
  DeltaNet& op = backward.forward;
  op.out = reader.floats(grad, "a gradient", 3);
  for (int i = 0; i < kDeltaInputs; i++) {
    op.inputs[i] = reader.floats(py::object(inputs[i]), "an input", 3);
    backward.grads[i] = output_like(reader, py::object(outs[i]), 3, op.inputs[i]);
  }
  check_values(op);
  const std::vector<int64_t> edges = to_starts(reader, starts, op.out.shape[1]);
  for (size_t i = 1; i < edges.size(); i++) {
    backward.sequences.push_back({edges[i - 1], edges[i] - edges[i - 1]});
  }
  return backward;
}

}  // namespace
}  // namespace nf4fuse
