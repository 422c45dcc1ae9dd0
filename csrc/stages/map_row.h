// One token of a Rowwise op. Each step rounds to the output's dtype, as transformers' do.
#pragma once

#include "rowwise.h"
#include "stages/input.h"

namespace nf4fuse {
namespace {

// `values` has room for whole vectors. The screen adds a `margin` to each tanh.
template <class Isa>
void apply_softcap(float cap, DType dtype, int64_t K, float* values, float margin = -0.0f) {
  for (int64_t k = K; k % kClasses; k++) values[k] = 0;
  for (int64_t k = 0; k < K; k++) values[k] /= cap;
  round_to(dtype, K, values);
  for (int64_t k = 0; k < K; k += Isa::kLanes) {
    Isa::store(values + k, hyperbolic_tangent<Isa>(Isa::load(values + k)) + margin);
  }
  round_to(dtype, K, values);
  for (int64_t k = 0; k < K; k++) values[k] *= cap;
}

template <class Isa>
void map_row(const Rowwise& op, int64_t token, float* __restrict values, float* __restrict buffer) {
  const int64_t b = token / op.out.shape[1], t = token % op.out.shape[1], K = op.out.shape[2];
  read(op.x, offset_of(op.x, b, op.rows ? op.rows[t] : t, 0), op.x.stride[2], K, values);
  for (int64_t first = 0; op.norm.weight.data && first < K; first += op.norm.weight.shape[0]) {
    apply_norm(op.norm, op.out.dtype, op.norm.weight.shape[0], values + first, buffer);
  }
  float factor = 1;
  if (op.factors.data) read(op.factors, offset_of(op.factors, b, t, 0), 1, 1, &factor);
  if (op.takes_sigmoid) {
    buffer[0] = factor;
    activate<Isa>(Activation::kSigmoid, op.out.dtype, 1, buffer);
    factor = buffer[0];
  }
  if ((factor *= op.scale) != 1) {
    for (int64_t k = 0; k < K; k++) values[k] *= factor;
    round_to(op.out.dtype, K, values);
  }
  if (op.softcap > 0) apply_softcap<Isa>(op.softcap, op.out.dtype, K, values);
  if (op.residual.data) {
    read(op.residual, offset_of(op.residual, b, t, 0), op.residual.stride[2], K, buffer);
    for (int64_t k = 0; k < K; k++) values[k] += buffer[k];
  }
  write(op.out, offset_of(op.out, b, t, 0), op.out.stride[2], K, values);
}

}  // namespace
}  // namespace nf4fuse
