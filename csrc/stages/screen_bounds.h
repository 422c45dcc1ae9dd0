// Upper bounds of a dense head's logits, from an int8 copy of it. A lane holds a row.
//
// Write a row as w = s (q + d) and a token as x = t (p + r), with integers q and p. Then
//   w.x = s (t q.p + t q.r + d.x)  <=  s (t q.p + |q| t |r| + |d| |x|)
// by Cauchy and Schwarz. q.p is exact, |d| and |r| are measured, and |q| <= 127 sqrt(K).
//
// The head sums in float32, in chains of at most K / 16 + 20 steps. So it differs from w.x by at
// most that many times 2^-24 |w| |x|. The slack has twice that, and 88 steps more for the rounding
// in this file. Scales and norms are kept from both ends of the float range, so that nothing
// overflows, and whatever underflows is far below the slack.
#pragma once

#include "screen_job.h"
#include "stages/map_row.h"
#include "stages/product_dense.h"
#include "stages/weights.h"

namespace nf4fuse {
namespace {

// Of the register tile.
constexpr int kScreenVectors = 2;
template <class Isa>
constexpr int kScreenTokens = 4 * Isa::kRowStrips;
constexpr float kLeastScreened = 0x1p-30f, kMostScreened = 0x1p40f;
constexpr float kNormMargin = 1.001f;  // covers the rounding of a sum of kMostScreenColumns squares
constexpr float kUnbounded = __builtin_inff();

// The largest magnitude, or 0 for values that are too large or not finite. Those become zeros.
float screened_range(float* values, int64_t count) {
  const auto largest = bit_cast<float>(largest_magnitude(values, count));
  if (largest <= kMostScreened) return greatest(largest, kLeastScreened);
  for (int64_t k = 0; k < count; k++) values[k] = 0;
  return 0;
}

// Rounds values * factor to integers, and gives the norm of what that leaves.
template <class Integer>
float round_and_measure(float* __restrict values, int64_t count, float factor,
                        Integer* __restrict integers) {
  for (int64_t k = 0; k < count; k++) {
    const float scaled = values[k] * factor, nearest = scaled + 0x1.8p23f - 0x1.8p23f;
    integers[k] = static_cast<int32_t>(nearest);
    values[k] = scaled - nearest;
  }
  return __builtin_sqrtf(dot_floats(values, values, count)) * kNormMargin;
}

// Fills kScreenRows rows of the copy. `values` has room for 5 * copy.width floats.
template <class Isa>
void copy_rows(const Tensor& weight, const Tensor& bias, const ScreenCopy& copy, int64_t first,
               float* values) {
  constexpr int kLanes = Isa::kLanes, kStrip = kScreenVectors * kLanes;
  const int64_t K = weight.shape[1], width = copy.width;
  auto* codes = reinterpret_cast<int8_t*>(values + width);  // [kLanes, width]
  for (int64_t row = first; row < first + kScreenRows; row++) {
    const int64_t source = least(row, weight.shape[0] - 1), lane = row % kLanes;
    read(weight, source * weight.stride[0], 1, K, values);
    for (int64_t k = K; k < width; k++) values[k] = 0;
    const float range = screened_range(values, width), factor = range ? 127 / range : 1;
    const float error = round_and_measure(values, width, factor, codes + lane * width);
    float offset = 0;
    if (bias.data) read(bias, source * bias.stride[0], 1, 1, &offset);
    const float size = __builtin_fabsf(offset);
    copy.scales[row] = 1 / factor;
    copy.errors[row] = error;
    copy.biases[row] = range && size <= kMostScreened ? offset + size * 0x1p-21f : kUnbounded;
    if (lane < kLanes - 1) continue;

    auto* to = reinterpret_cast<float*>(copy.codes + row / kStrip * kStrip * width);
    to += (row - lane) % kStrip;
    for (int64_t word = 0; word < width / 4; word += 4) {
      typename Isa::Float columns[4];
      load_columns<Isa>(values + width + word, width / 4, kLanes, columns);
      NF4FUSE_UNROLL for (int j = 0; j < 4; j++) Isa::store(to + (word + j) * kStrip, columns[j]);
    }
  }
}

// Token t of x, which is [1, T, K]. `values` has room for 2 * width floats.
void round_token(const Tensor& x, int64_t t, int64_t width, float* values, ScreenToken& token) {
  read(x, t * x.stride[1], x.stride[2], x.shape[2], values);
  for (int64_t k = x.shape[2]; k < width; k++) values[k] = 0;
  const float range = screened_range(values, width), root = __builtin_sqrtf(width);
  const float norm = (__builtin_sqrtf(dot_floats(values, values, width)) + range) * kNormMargin;
  // |q.p| <= 127 sqrt(K) (|x| / t + sqrt(K) / 2), which must fit int32.
  const float factor = range ? least(32767 / range, 1.6e7f / (root * norm)) : 1;
  auto* rounded = reinterpret_cast<int32_t*>(values + width);
  const float rest = round_and_measure(values, width, factor, rounded) / factor;
  for (int64_t p = 0; p < width / 2; p++) {
    const int32_t* pair = rounded + p / 2 * 4 + p % 2;
    token.pairs[p] = static_cast<uint16_t>(pair[0]) | static_cast<uint32_t>(pair[2]) << 16;
  }
  token.step = 1 / factor;
  token.norm = range ? norm : kUnbounded;
  token.slack = 128 * root * (rest + (width / 16 + 64) * 0x1p-23f * (norm + rest));
}

// Each token's bounds go kScreenRows apart. Inlined, it would lose registers to its caller.
template <class Isa, int Tokens = kScreenTokens<Isa> >
__attribute__((noinline)) void bound_strip(const ScreenCopy& copy, int64_t row,
                                           const ScreenToken* tokens, int64_t count, bool is_cold,
                                           float* out) {
  if constexpr (Tokens > 1) {
    if (count < Tokens) {
      return bound_strip<Isa, Tokens - 1>(copy, row, tokens, count, is_cold, out);
    }
  }
  using Int = typename Isa::Int;
  constexpr int kLanes = Isa::kLanes, kBytes = 4 * kLanes;
  const auto* codes = reinterpret_cast<const uint8_t*>(copy.codes + row * copy.width);
  const int64_t ahead = is_cold ? Isa::kPrefetchBytes : 0;
  Int sums[Tokens][kScreenVectors] = {};
  const int32_t* x[Tokens];
  NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) x[t] = tokens[t].pairs;
  for (int64_t p = 0, end = copy.width / 2; p < end; p += 2, codes += kScreenVectors * kBytes) {
    Int w[kScreenVectors][2];
    NF4FUSE_UNROLL for (int v = 0; v < kScreenVectors; v++) {
      if (v * kBytes % 64 == 0) prefetch(codes, ahead + v * kBytes);
      Isa::widen_bytes(Isa::load_bytes(codes + v * kBytes), w[v]);
    }
    NF4FUSE_UNROLL for (int half = 0; half < 2; half++) {
      NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
        const Int input = Isa::broadcast(x[t][p + half]);
        NF4FUSE_UNROLL for (int v = 0; v < kScreenVectors; v++) {
          Isa::dot(sums[t][v], input, w[v][half]);
        }
      }
    }
  }
  NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
    NF4FUSE_UNROLL for (int v = 0; v < kScreenVectors; v++) {
      const int64_t at = row + v * kLanes;
      const auto radius = Isa::load(copy.errors + at) * tokens[t].norm + tokens[t].slack;
      const auto most = Isa::to_float(sums[t][v]) * tokens[t].step + radius;
      Isa::store(out + t * kScreenRows + v * kLanes,
                 most * Isa::load(copy.scales + at) + Isa::load(copy.biases + at));
    }
  }
}

// Each token's bounds of kScreenRows rows. They take the logits' own last steps, each of which
// keeps a larger number from becoming the smaller.
template <class Isa>
void bound_rows(const ScreenCopy& copy, int64_t first, const ScreenToken* tokens, int64_t count,
                const Tensor& bounds) {
  constexpr float kTanhMargin = 2e-5f;  // twice its error
  const int64_t rows = least<int64_t>(kScreenRows, bounds.shape[2] - first);
  alignas(64) float raw[kScreenTokens<Isa>][kScreenRows], capped[kScreenRows];
  for (int64_t t = 0; t < count; t++) {  // short runs, which no CPU foresees
    const int64_t size = size_of(bounds.dtype);
    for (int64_t at = 0; at < rows * size; at += 64)
      prefetch(bounds.data, (tokens[t].offset + first) * size + at);
  }
  for (int64_t t = 0; t < count; t += kScreenTokens<Isa>) {
    for (int row = 0; row < kScreenRows; row += kScreenVectors * Isa::kLanes) {
      bound_strip<Isa>(copy, first + row, tokens + t, count - t, t == 0, raw[0] + row);
    }
    for (int64_t i = 0; i < least<int64_t>(kScreenTokens<Isa>, count - t); i++) {
      float* own = raw[i];
      if (copy.softcap > 0) {
        for (int r = 0; r < kScreenRows; r++) capped[r] = own[r];
        round_to(bounds.dtype, kScreenRows, capped);
        apply_softcap<Isa>(copy.softcap, bounds.dtype, kScreenRows, capped, kTanhMargin);
        for (int r = 0; r < kScreenRows; r++) own[r] = own[r] < kUnbounded ? capped[r] : kUnbounded;
      }
      write(bounds, tokens[t + i].offset + first * bounds.stride[2], bounds.stride[2], rows, own);
    }
  }
}

// One logit of x, with the bits that the whole head gives it in that dtype.
template <class Isa>
float head_logit(const Head& head, const float* x, DType dtype, int64_t row) {
  const Tensor& weight = head.weight.dense;
  alignas(64) float logit[kClasses];
  with_format(weight.dtype, [&](auto format) {
    using Stored = typename decltype(format)::Stored;
    const Stored* rows[] = {static_cast<const Stored*>(weight.data) + row * weight.stride[0]};
    multiply_dense<Isa, decltype(format), 1>(format, rows, x, weight.shape[1], false, logit, 0);
  });
  float bias = 0;
  if (head.bias.data) read(head.bias, row * head.bias.stride[0], 1, 1, &bias);
  logit[0] += bias;
  round_to(dtype, 1, logit);
  if (head.softcap > 0) apply_softcap<Isa>(head.softcap, dtype, 1, logit);
  round_to(dtype, 1, logit);
  return logit[0];
}

}  // namespace
}  // namespace nf4fuse
