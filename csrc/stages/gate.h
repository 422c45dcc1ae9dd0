// One token's way through the gate between an expert's two products, forwards and backwards.
#pragma once

#include "experts.h"
#include "stages/row_backward.h"

namespace nf4fuse {
namespace {

// Where a token's values of the gate and of up lie, in a tensor of [1, tokens, 2 * width].
struct Halves {
  int64_t gate, up, stride, width;

  Halves(const Gate& kind, const Tensor& products, int64_t token)
      : gate(offset_of(products, 0, token, 0)),
        up(gate + (kind.interleaved ? 1 : products.shape[2] / 2) * products.stride[2]),
        stride((kind.interleaved ? 2 : 1) * products.stride[2]),
        width(products.shape[2] / 2) {}
};

// A NaN stays one.
NF4FUSE_INLINE float at_most(float x, float limit) { return x > limit ? limit : x; }
NF4FUSE_INLINE float clamped(float x, float limit) { return -at_most(-at_most(x, limit), limit); }

// Fills `hidden` with the gate's result. Both it and `gate` have room for whole vectors.
template <class Isa>
void apply_gate(const Gate& kind, const Tensor& products, int64_t token, float* __restrict hidden,
                float* __restrict gate) {
  const Halves at(kind, products, token);
  const int64_t width = at.width;
  read(products, at.gate, at.stride, width, gate);
  read(products, at.up, at.stride, width, hidden);
  if (kind.activation != Activation::kNone) {
    activate<Isa>(kind.activation, products.dtype, width, gate);
  } else {
    const float limit = kind.limit;
    for (int64_t k = 0; k < width; k++) hidden[k] = clamped(hidden[k], limit) + 1;
    for (int64_t k = 0; k < width; k++) gate[k] = at_most(gate[k], limit);
    for (int64_t k = width; k % kClasses; k++) gate[k] = 0;
    for (int64_t k = 0; k < width; k += Isa::kLanes) {
      const auto g = Isa::load(gate + k);
      Isa::store(gate + k, times_sigmoid<Isa>(g, g * kind.alpha));
    }
    round_to(products.dtype, width, hidden);
    round_to(products.dtype, width, gate);
  }
  for (int64_t k = 0; k < width; k++) hidden[k] *= gate[k];
  round_to(products.dtype, width, hidden);
}

// As `activate_with_slopes`, for the factor that a clamped gate gives.
template <class Isa>
void clamp_with_slopes(const Gate& kind, int64_t width, float* values, float* slopes) {
  using Float = typename Isa::Float;
  const Float limit = Isa::broadcast(kind.limit);
  for (int64_t k = 0; k < width; k += Isa::kLanes) {
    const Float raw = Isa::load(values + k);
    const Float g = raw > limit ? limit : raw;
    const Float u = g * kind.alpha;
    const Float share = times_sigmoid<Isa>(Isa::broadcast(1.0f), u);
    Isa::store(values + k, g * share);
    Isa::store(slopes + k, raw > limit ? Isa::broadcast(0.0f) : share + u * share * (1.0f - share));
  }
}

// Writes `weight` times the gradient of the token's products, and returns the dot product of the
// gate's result with its gradient. That gradient is the first of the four rows of `scratch`, each
// of `width`, which 32 divides.
template <class Isa>
float gate_backward(const Gate& kind, const Tensor& products, int64_t token, float weight,
                    const Tensor& out, float* scratch) {
  const Halves at(kind, products, token);
  const int64_t width = at.width;
  float* __restrict grad = scratch;
  float* __restrict gate = scratch + width;
  float* __restrict up = scratch + 2 * width;
  float* __restrict slopes = scratch + 3 * width;
  read(products, at.gate, at.stride, width, gate);
  read(products, at.up, at.stride, width, up);
  const bool clamps = kind.activation == Activation::kNone;
  if (clamps) {
    clamp_with_slopes<Isa>(kind, width, gate, slopes);
  } else {
    activate_with_slopes<Isa>(kind.activation, width, gate, slopes);
  }
  const float limit = clamps ? kind.limit : __builtin_inff();
  const float shift = clamps ? 1 : 0;
  for (int64_t k = 0; k < width; k++) {
    const float factor = clamped(up[k], limit) + shift;
    up[k] = __builtin_fabsf(up[k]) > limit ? 0 : weight * grad[k] * gate[k];
    grad[k] *= factor;
    slopes[k] *= weight * grad[k];
  }
  const Halves to(kind, out, token);
  write(out, to.gate, to.stride, width, slopes);
  write(out, to.up, to.stride, width, up);
  return dot_floats(grad, gate, width);
}

}  // namespace
}  // namespace nf4fuse
