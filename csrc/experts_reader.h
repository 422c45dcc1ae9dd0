// Turns the descriptions of backends/experts.py into the arguments of experts.h.
#pragma once

#include "arguments.h"
#include "experts.h"

namespace nf4fuse {
namespace {

// Its weight, and how many experts that has.
std::pair<Weight, int64_t> to_stack(Reader& reader, py::handle stack) {
  const Weight weight = to_any_weight(reader, Fields(stack)["weight"]);
  const int64_t experts = Fields(stack).get<int32_t>("experts");
  require(experts > 0 && weight.rows % experts == 0, "experts", "must divide the weight's rows");
  return {weight, experts};
}

Grouped to_grouped(Reader& reader, py::handle x, py::handle stack, py::handle choices,
                   py::handle out) {
  Grouped g{};
  std::tie(g.stack, g.experts) = to_stack(reader, stack);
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
  m.activation = to_activation(fields.get<std::string>("activation"));
  require(m.activation != Activation::kNone, "the experts", "need an activation");
  return m;
}

}  // namespace
}  // namespace nf4fuse
