// One token's gradient through a norm, an activation, a gate or rotary.
//
// It is all in float32, and takes the forward pass's roundings as exact.
#pragma once

#include "stages/epilogue.h"
#include "stages/input.h"

namespace nf4fuse {
namespace {

void through_norm(const Norm& norm, int64_t K, float* __restrict x, float* __restrict grad,
                  float* __restrict buffer) {
  const float factor = standardise(norm, K, x, buffer);
  const float offset = norm.offset;
  read(norm.weight, 0, norm.weight.stride[0], K, buffer);
  for (int64_t k = 0; k < K; k++) grad[k] *= offset + buffer[k];
  float mean = 0;
  if (norm.centers) {
    for (int64_t k = 0; k < K; k++) buffer[k] = 1;
    mean = dot_floats(grad, buffer, K) / K;
  }
  const float along = dot_floats(grad, x, K) / K;
  for (int64_t k = 0; k < K; k++) grad[k] = (grad[k] - mean - x[k] * along) * factor;
}

// Turns `values` into their activations, and writes its slopes. Both have room for whole vectors.
template <class Isa>
void activate_with_slopes(Activation activation, int64_t K, float* values, float* slopes) {
  using Float = typename Isa::Float;
  for (int64_t k = K; k % kClasses; k++) values[k] = 0;
  // Each activation but the sigmoid is x * share(x).
  const auto store = [&](int64_t k, Float x, Float share, Float slope_of_share) {
    Isa::store(values + k, x * share);
    Isa::store(slopes + k, share + x * slope_of_share);
  };
  const auto store_sigmoid = [&](int64_t k, Float x, Float u, Float slope_of_u) {
    const Float e = exponential<Isa>(u < 0.0f ? u : -u), upper = 1.0f / (1.0f + e);
    store(k, x, u < 0.0f ? e * upper : upper, e * upper * upper * slope_of_u);
  };
  for (int64_t k = 0; k < K; k += Isa::kLanes) {
    const Float x = Isa::load(values + k);
    if (activation == Activation::kSilu) {
      store_sigmoid(k, x, x, Isa::broadcast(1.0f));
    } else if (activation == Activation::kSigmoid) {
      const Float share = times_sigmoid<Isa>(Isa::broadcast(1.0f), x);
      Isa::store(values + k, share);
      Isa::store(slopes + k, times_sigmoid<Isa>(share, -x));
    } else if (activation == Activation::kGelu) {
      store(k, x, normal_cdf<Isa>(x), 0.39894228f * exponential<Isa>(x * x * -0.5f));
    } else {
      const Float u = (x + 0.044715f * x * x * x) * 1.5957691f;
      store_sigmoid(k, x, u, (1.0f + 0.134145f * x * x) * 1.5957691f);
    }
  }
}

// Writes the gradients of x and of any gate, from `grad`, that of the prologue's result, which it
// overwrites. `scratch` has room for three rows of whole vectors.
template <class Isa>
void prologue_backward(const Projection& p, int64_t token, float* __restrict grad,
                       const Tensor& x_grad, const Tensor& gate_grad, float* scratch) {
  const int64_t K = p.x.shape[2];
  const int64_t stride = (K + kClasses - 1) / kClasses * kClasses;
  float* __restrict x = scratch;
  float* __restrict gate = scratch + stride;
  float* __restrict slopes = scratch + 2 * stride;
  if (p.norm.weight.data || p.activation != Activation::kNone) {
    read_token(p.x, token, x);
  }
  if (p.norm.weight.data) {
    through_norm(p.norm, K, x, grad, slopes);
  } else if (p.gate.data) {
    read_token(p.gate, token, gate);
    activate_with_slopes<Isa>(p.activation, K, gate, slopes);
    for (int64_t k = 0; k < K; k++) slopes[k] *= grad[k] * x[k];
    write_token(gate_grad, token, slopes);
    for (int64_t k = 0; k < K; k++) grad[k] *= gate[k];
  } else if (p.activation != Activation::kNone) {
    activate_with_slopes<Isa>(p.activation, K, x, slopes);
    for (int64_t k = 0; k < K; k++) grad[k] *= slopes[k];
  }
  write_token(x_grad, token, grad);
}

// `scratch` has room for two heads.
void unrotate(const Projection& p, int64_t token, const Tensor& grad, const Tensor& out,
              float* scratch) {
  const int64_t b = token / grad.shape[2], t = token % grad.shape[2], D = grad.shape[3];
  for (int64_t head = 0; head < grad.shape[1]; head++) {
    read(grad, offset_of(grad, b, head, t), grad.stride[3], D, scratch);
    rotate_head(p, b, t, scratch, scratch + D, true);
    write(out, offset_of(out, b, head, t), out.stride[3], D, scratch);
  }
}

}  // namespace
}  // namespace nf4fuse
