// Reads one token of x as floats: through an RMS norm, or times SiLU of a gate.
//
// It rounds to x's dtype wherever transformers' Llama does.
#pragma once

#include "stages/softmax.h"

namespace nf4fuse {
namespace {

void apply_norm(const Norm& norm, DType dtype, int64_t K, float* __restrict x,
                float* __restrict weight) {
  const float factor = 1 / __builtin_sqrtf(dot_floats(x, x, K) / K + norm.eps);
  for (int64_t k = 0; k < K; k++) x[k] *= factor;
  round_to(dtype, K, x);
  read(norm.weight, 0, norm.weight.stride[0], K, weight);
  for (int64_t k = 0; k < K; k++) x[k] *= weight[k];
  round_to(dtype, K, x);
}

// `gate` has room for whole vectors.
template <class Isa>
void apply_gate(DType dtype, int64_t K, float* __restrict x, float* __restrict gate) {
  for (int64_t k = K; k % kClasses; k++) gate[k] = 0;
  for (int64_t k = 0; k < K; k += Isa::kLanes) {
    const auto g = Isa::load(gate + k), e = exponential<Isa>(g < 0.0f ? g : -g);
    Isa::store(gate + k, (g < 0.0f ? g * e : g) / (1.0f + e));
  }
  round_to(dtype, K, gate);
  for (int64_t k = 0; k < K; k++) x[k] *= gate[k];
  round_to(dtype, K, x);
}

template <class Isa>
void read_input(const Projection& p, int64_t token, float* values, float* buffer) {
  const int64_t b = token / p.x.shape[1], t = token % p.x.shape[1], K = p.x.shape[2];
  read(p.x, offset_of(p.x, b, t, 0), p.x.stride[2], K, values);
  if (p.norm.weight.data) apply_norm(p.norm, p.x.dtype, K, values, buffer);
  if (p.gate.data) {
    read(p.gate, offset_of(p.gate, b, t, 0), p.gate.stride[2], K, buffer);
    apply_gate<Isa>(p.x.dtype, K, values, buffer);
  }
}

}  // namespace
}  // namespace nf4fuse
