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
#include "stages/weights.h"

namespace nf4fuse {
namespace {

constexpr int kScreenVectors = 2, kScreenTokens = 4;  // of the register tile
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

template <class Isa, int Tokens = kScreenTokens>
void bound_strip(const ScreenCopy& copy, int64_t row, const ScreenToken* tokens, int64_t count,
                 bool is_cold) {
  if constexpr (Tokens > 1) {
    if (count < Tokens) {
      return bound_strip<Isa, Tokens - 1>(copy, row, tokens, count, is_cold);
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
      Isa::store(tokens[t].bounds + at,
                 most * Isa::load(copy.scales + at) + Isa::load(copy.biases + at));
    }
  }
}

// Each token's bounds of kScreenRows rows, and their peak.
template <class Isa>
void bound_rows(const ScreenCopy& copy, int64_t first, const ScreenToken* tokens, int64_t count) {
  for (int64_t row = first; row < first + kScreenRows; row += kScreenVectors * Isa::kLanes) {
    for (int64_t t = 0; t < count; t += kScreenTokens) {
      bound_strip<Isa>(copy, row, tokens + t, count - t, t == 0);
    }
  }
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  for (int64_t t = 0; t < count; t++) {
    const float* bounds = tokens[t].bounds + first;
    float tops[16];
    for (int i = 0; i < 16; i++) {
      tops[i] = larger(larger(bounds[i], bounds[i + 16]), larger(bounds[i + 32], bounds[i + 48]));
    }
    tokens[t].peaks[first / kScreenRows] = fold(tops, larger);
  }
}

}  // namespace
}  // namespace nf4fuse
