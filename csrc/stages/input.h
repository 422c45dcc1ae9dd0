// Reads one token of x as floats: through a norm, or an activation, or times that of a gate.
//
// It rounds to x's dtype wherever transformers does.
#pragma once

#include "stages/softmax.h"

namespace nf4fuse {
namespace {

// The norm without its weight and bias. Returns what x was multiplied by.
NF4FUSE_INLINE float standardise(const Norm& norm, int64_t K, float* __restrict x,
                                 float* __restrict buffer) {
  if (norm.centers) {
    for (int64_t k = 0; k < K; k++) buffer[k] = 1;
    const float mean = dot_floats(x, buffer, K) / K;
    for (int64_t k = 0; k < K; k++) x[k] -= mean;
  }
  const float factor = 1 / __builtin_sqrtf(dot_floats(x, x, K) / K + norm.eps);
  for (int64_t k = 0; k < K; k++) x[k] *= factor;
  return factor;
}

void apply_norm(const Norm& norm, DType dtype, int64_t K, float* __restrict x,
                float* __restrict buffer) {
  standardise(norm, K, x, buffer);
  const float offset = norm.offset;
  if (!norm.centers && offset == 0 && !norm.rounds_once) round_to(dtype, K, x);
  read(norm.weight, 0, norm.weight.stride[0], K, buffer);
  for (int64_t k = 0; k < K; k++) x[k] *= offset + buffer[k];
  if (norm.bias.data) {
    read(norm.bias, 0, norm.bias.stride[0], K, buffer);
    for (int64_t k = 0; k < K; k++) x[k] += buffer[k];
  }
  round_to(dtype, K, x);
}

// x * sigmoid(u)
template <class Isa, class Float = typename Isa::Float>
NF4FUSE_INLINE Float times_sigmoid(Float x, Float u) {
  const Float e = exponential<Isa>(u < 0.0f ? u : -u);
  return (u < 0.0f ? x * e : x) / (1.0f + e);
}

// The normal distribution's function. Its tail is formula 26.2.17 of Abramowitz and Stegun, within
// 1e-7.
template <class Isa, class Float = typename Isa::Float>
NF4FUSE_INLINE Float normal_cdf(Float x) {
  constexpr float kTerms[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
  const Float t = 1.0f / (1.0f + 0.2316419f * (x < 0.0f ? -x : x));
  Float series = t * 1.330274429f;
  for (const float term : kTerms) series = (series + term) * t;
  const Float tail = series * 0.39894228f * exponential<Isa>(x * x * -0.5f);
  return x < 0.0f ? tail : 1.0f - tail;
}

// `values` has room for whole vectors.
template <class Isa>
void activate(Activation activation, DType dtype, int64_t K, float* values) {
  using Float = typename Isa::Float;
  const auto apply = [&](const auto& function) {
    for (int64_t k = 0; k < K; k += Isa::kLanes) {
      Isa::store(values + k, function(Isa::load(values + k)));
    }
  };
  for (int64_t k = K; k % kClasses; k++) values[k] = 0;
  if (activation == Activation::kSilu) {
    apply([](Float x) { return times_sigmoid<Isa>(x, x); });
  } else if (activation == Activation::kSigmoid) {
    apply([](Float x) { return times_sigmoid<Isa>(Isa::broadcast(1.0f), x); });
  } else if (activation == Activation::kGelu) {
    apply([](Float x) { return x * normal_cdf<Isa>(x); });
  } else {  // (1 + tanh(u)) / 2 is sigmoid(2u)
    apply([](Float x) { return times_sigmoid<Isa>(x, (x + 0.044715f * x * x * x) * 1.5957691f); });
  }
  round_to(dtype, K, values);
}

template <class Isa>
void read_input(const Projection& p, int64_t token, float* __restrict values,
                float* __restrict buffer) {
  const int64_t b = token / p.x.shape[1], t = token % p.x.shape[1], K = p.x.shape[2];
  read(p.x, offset_of(p.x, b, p.rows ? p.rows[t] : t, 0), p.x.stride[2], K, values);
  if (p.norm.weight.data) apply_norm(p.norm, p.x.dtype, K, values, buffer);
  if (p.activation == Activation::kNone) return;
  if (p.gate.data) {
    read(p.gate, offset_of(p.gate, b, t, 0), p.gate.stride[2], K, buffer);
  } else {
    for (int64_t k = 0; k < K; k++) buffer[k] = values[k], values[k] = 1;
  }
  activate<Isa>(p.activation, p.x.dtype, K, buffer);
  for (int64_t k = 0; k < K; k++) values[k] *= buffer[k];
  round_to(p.x.dtype, K, values);
}

}  // namespace
}  // namespace nf4fuse
