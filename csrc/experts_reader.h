// Turns the descriptions of backends/experts.py into the arguments of experts.h.
#pragma once

#include "arguments.h"
#include "backward_reader.h"
#include "experts.h"

namespace nf4fuse {
namespace {

// Its weight, and how many experts that has.
std::pair<Weight, int64_t> to_stacked_weight(Reader& reader, py::handle stack) {
  const Weight weight = to_any_weight(reader, Fields(stack)["weight"]);
  const int64_t experts = Fields(stack).get<int32_t>("experts");
  require(experts > 0 && weight.rows % experts == 0, "experts", "must divide the weight's rows");
  return {weight, experts};
}

Grouped to_grouped(Reader& reader, py::handle x, py::handle stack, py::handle choices,
                   py::handle out) {
  Grouped g{};
  std::tie(g.stack, g.experts) = to_stacked_weight(reader, stack);
  g.x = reader.floats(x, "x", 3);
  g.out = reader.output(out, 3);
  const Value indices = reader.value(choices, true);
  require(indices.ndim == 1 && indices.tensor.dtype == DType::kInt32, "choices", "are not int32");
  g.choices = static_cast<const int32_t*>(indices.tensor.data);
  const int64_t tokens = g.x.shape[1], pairs = indices.tensor.shape[0];
  require(g.x.shape[0] == 1 && g.x.shape[2] == g.stack.columns, "x", "does not match the weight");
  require(pairs < 1 << 30 && (tokens ? pairs % tokens : pairs) == 0, "choices", "do not match x");
  const int64_t shape[] = {1, pairs, g.stack.rows / g.experts};
  require(std::equal(shape, shape + 3, g.out.shape), "out", "does not match the choices");
  check_size(1, pairs, g.stack.columns);
  return g;
}

bool is_contiguous(const Tensor& matrix) {
  return (matrix.shape[0] == 1 || matrix.stride[0] == matrix.shape[1]) &&
         (matrix.shape[1] == 1 || matrix.stride[1] == 1);
}

Lora to_stacked_lora(Reader& reader, const Fields& fields, const Weight& weight, int64_t experts) {
  const Tensor down = reader.floats(fields["down"], "a LoRA", 2);
  const Tensor up = reader.floats(fields["up"], "a LoRA", 2);
  const int64_t ranks = down.shape[0];
  require(ranks > 0 && ranks % experts == 0 && ranks / experts < 1 << 20 &&
              down.shape[1] == weight.columns && up.shape[0] == weight.rows / experts &&
              up.shape[1] == ranks,
          "a LoRA", "does not match its experts");
  require(is_contiguous(down) && is_contiguous(up), "a LoRA of experts", "is not contiguous");
  require(fields.get<uint32_t>("threshold") == 0, "a LoRA of experts", "has dropout");
  return {down, up, fields.get<float>("gain"), 0, 0};
}

std::pair<Stack, int64_t> to_stack(Reader& reader, py::handle described) {
  const Fields fields(described);
  const auto [weight, experts] = to_stacked_weight(reader, described);
  Stack stack{weight, {}, {}};
  const Tensor bias = reader.optional(fields["bias"], "bias", {experts, weight.rows / experts});
  if (bias.data) {
    require(is_contiguous(bias), "the experts' bias", "is not contiguous");
    stack.bias = {bias.data, bias.dtype, {weight.rows}, {1}};
  }
  for (const py::handle lora : fields["loras"]) {
    stack.loras.push_back(to_stacked_lora(reader, Fields(lora), weight, experts));
  }
  return {stack, experts};
}

Gate to_gate(const Fields& mixture) {
  const py::object activation = mixture["activation"];
  Gate gate{Activation::kNone, 0, 0, mixture.get<bool>("interleaved")};
  if (py::isinstance<py::tuple>(activation)) {
    gate.alpha = Fields(activation).get<float>("alpha");
    gate.limit = Fields(activation).get<float>("limit");
  } else {
    gate.activation = to_activation(mixture.get<std::string>("activation"));
    require(gate.activation != Activation::kNone, "the experts", "need an activation");
  }
  return gate;
}

// All but its values.
Mixture to_mixture(Reader& reader, const Fields& fields) {
  Mixture m{};
  int64_t experts_of_down;
  std::tie(m.gate_up, m.experts) = to_stack(reader, fields["gate_up"]);
  std::tie(m.down, experts_of_down) = to_stack(reader, fields["down"]);
  require(m.experts == experts_of_down && m.gate_up.rows / m.experts == 2 * m.down.columns &&
              m.down.rows / m.experts == m.gate_up.columns,
          "the experts", "have shapes that do not fit together");
  m.top_k = fields.get<int64_t>("top_k");
  require(0 < m.top_k && m.top_k <= m.experts, "top_k", "must be from 1 to the count of experts");
  m.renormalizes = fields.get<bool>("renormalizes");
  m.scales = reader.optional(fields["scales"], "the experts' scales", {m.experts});
  m.gate = to_gate(fields);
  return m;
}

// A matrix as [1, rows, columns].
Tensor as_batch(const Tensor& m) {
  return {m.data, m.dtype, {1, m.shape[0], m.shape[1]}, {0, m.stride[0], m.stride[1]}};
}

MixtureBackward to_mixture_backward(Reader& reader, py::handle x, py::handle op, py::handle routing,
                                    py::handle grad, py::handle gradients) {
  MixtureBackward b{};
  Mixture& m = b.forward = to_mixture(reader, Fields(op));
  const int64_t K = m.gate_up.columns, width = m.down.columns;
  require(m.gate_up.packed && m.down.packed && K % 32 == 0 && width % 32 == 0, "the experts",
          "need NF4 weights with a multiple of 32 columns");
  const Tensor rows = reader.floats(x, "x", 2);
  const int64_t tokens = rows.shape[0];
  require(tokens > 0 && rows.shape[1] == K, "x", "does not match the weight");
  require(1.0 * tokens * m.top_k < 0x1p31, "x", "has too many tokens");
  check_size(tokens, m.top_k, std::max(K, 2 * width));
  m.x = as_batch(rows);
  b.grad = as_batch(reader.optional(grad, "a gradient", {tokens, K}));
  require(b.grad.data, "a gradient", "is missing");

  const Fields routed(routing), outs(gradients);
  const Value choices = reader.value(routed["choices"], true);
  const Tensor weights = reader.floats(routed["weights"], "the weights", 2);
  const Tensor weights_grad = output_like(reader, outs["weights"], 2, weights);
  require(choices.ndim == 2 && choices.tensor.dtype == DType::kInt32, "choices", "are not int32");
  for (const Tensor& each : {choices.tensor, weights, weights_grad}) {
    require(each.shape[0] == tokens && each.shape[1] == m.top_k && is_contiguous(each),
            "the routing", "does not match x");
  }
  require(weights.dtype == DType::kFloat32 && weights_grad.dtype == DType::kFloat32, "the weights",
          "are not float32");
  b.choices = static_cast<const int32_t*>(choices.tensor.data);
  b.weights = static_cast<const float*>(weights.data);
  b.weights_grad = static_cast<float*>(weights_grad.data);
  b.x_grad = as_batch(output_like(reader, outs["x"], 2, rows));

  const py::sequence lora_grads = outs["loras"];
  for (const Stack* stack : {&m.gate_up, &m.down}) {
    for (const Lora& lora : stack->loras) {
      const py::sequence pair = lora_grads[b.loras.size()];
      const Tensor down = output_like(reader, py::object(pair[0]), 2, lora.down);
      const Tensor up = output_like(reader, py::object(pair[1]), 2, lora.up);
      require(is_contiguous(down) && is_contiguous(up) && up.dtype == lora.up.dtype, "a gradient",
              "is not like its LoRA");
      b.loras.push_back({down, up});
    }
  }
  return b;
}

}  // namespace
}  // namespace nf4fuse
