// Finishes an item's fp32 tile in cache: bias, LoRA, addend, clip, norm, rotary and store.
//
// Between steps it rounds as separate calls would, so that fusing changes no bit.
#pragma once

#include "stages/lora.h"

namespace nf4fuse {
namespace {

// An item's outputs are short runs, which no CPU foresees, and which another core last read.
constexpr int kTokensAhead = 8;

// Turns pair j, which is (first[j * Stride], second[j * Stride]), by its angle.
template <int Stride>
NF4FUSE_INLINE void rotate(float* __restrict first, float* __restrict second,
                           const float* __restrict cos, const float* __restrict sin,
                           int64_t pairs) {
  for (int64_t j = 0; j < pairs; j++) {
    const float a = first[j * Stride], b = second[j * Stride];
    first[j * Stride] = a * cos[j] - b * sin[j];
    second[j * Stride] = b * cos[j] + a * sin[j];
  }
}

// `buffer` has room for a head.
void rotate_head(const Projection& p, int64_t b, int64_t t, float* head, float* buffer,
                 bool is_backward = false) {
  const int64_t pairs = p.cos.shape[2];
  float* cos = buffer;
  float* sin = buffer + pairs;
  read(p.cos, b * p.cos.stride[0] + t * p.cos.stride[1], p.cos.stride[2], pairs, cos);
  read(p.sin, b * p.sin.stride[0] + t * p.sin.stride[1], p.sin.stride[2], pairs, sin);
  for (int64_t j = 0; j < pairs && is_backward; j++) sin[j] = -sin[j];
  if (p.interleaved) {
    rotate<2>(head, head + 1, cos, sin, pairs);
  } else {
    rotate<1>(head, head + pairs, cos, sin, pairs);
  }
}

// Reads `count` entries of an optional vector, from entry `first`.
void read_or_zeros(const Tensor& vector, int64_t first, int64_t count, float* values) {
  if (vector.data) return read(vector, first * vector.stride[0], vector.stride[0], count, values);
  for (int64_t i = 0; i < count; i++) values[i] = 0;
}

void normalise_head(const Norm& norm, const float* __restrict weight, const float* __restrict bias,
                    int64_t D, float* __restrict y) {
  if (norm.centers) {
    float sum = 0;
    for (int64_t d = 0; d < D; d++) sum += y[d];
    for (int64_t d = 0; d < D; d++) y[d] -= sum / D;
  }
  const float factor = 1 / __builtin_sqrtf(dot_floats(y, y, D) / D + norm.eps),
              offset = norm.offset;
  for (int64_t d = 0; d < D; d++) y[d] = y[d] * factor * (offset + weight[d]) + bias[d];
}

NF4FUSE_INLINE void rotate_and_store(const Projection& p, const Segment& segment, int64_t token,
                                     int64_t head, int64_t first_dim, int64_t count, float* y,
                                     float* buffer) {
  const Tensor& out = segment.out;
  if (segment.rotates) {
    round_to(out.dtype, count, y);
    rotate_head(p, token / p.x.shape[1], token % p.x.shape[1], y, buffer);
  }
  const int64_t slot = segment.slots ? segment.slots[token] : token, across = out.shape[2];
  if (slot < 0) return;
  write(out, offset_of(out, slot / across, head, slot % across, first_dim), out.stride[3], count,
        y);
}

template <class Isa>
void finish(const Job& job, const Item& item, const Scratch& scratch) {
  const Segment& segment = *item.segment;
  const Tensor &out = segment.out, &addend = segment.addend;
  const int64_t rows = item.rows, T = job.projection->x.shape[1];
  float* __restrict bias = scratch.row;
  float* __restrict norm_weight = bias + scratch.tile_stride;
  float* __restrict norm_bias = norm_weight + scratch.tile_stride;
  float* __restrict buffer = norm_bias + scratch.tile_stride;
  read_or_zeros(segment.bias, item.first_row, rows, bias);
  stage_ups<Isa>(item, scratch);
  if (segment.norm.weight.data) {
    read_or_zeros(segment.norm.weight, 0, rows, norm_weight);
    read_or_zeros(segment.norm.bias, 0, rows, norm_bias);
  }

  for (int64_t i = 0; i < item.tokens; i++) {
    const int64_t token = item.first_token + i, b = token / T, t = token % T;
    if (!segment.slots && t + kTokensAhead < T) {
      const int64_t ahead = offset_of(out, b, item.head, t + kTokensAhead, item.first_dim);
      for (int64_t r = 0; r < rows; r += 16) prefetch(out.data, (ahead + r) * size_of(out.dtype));
    }
    const float gain = job.gains[token];
    float* __restrict y = scratch.tile + i * scratch.tile_stride;
    for (int64_t r = 0; r < rows; r++) y[r] = y[r] * gain + bias[r];
    if (segment.num_loras) {
      round_to(out.dtype, rows, y);
      if (i % kTermTokens == 0) {
        project_up<Isa>(job, item, scratch, token, least<int64_t>(kTermTokens, item.tokens - i));
      }
      const float* __restrict term = scratch.terms + i % kTermTokens * scratch.tile_stride;
      for (int64_t r = 0; r < rows; r++) y[r] += term[r];
    }
    if (addend.data) {
      round_to(out.dtype, rows, y);
      read(addend, offset_of(addend, b, t, item.first_row), addend.stride[2], rows, buffer);
      for (int64_t r = 0; r < rows; r++) y[r] += buffer[r];
    }
    if (const float clip = segment.clip; clip > 0) {
      for (int64_t r = 0; r < rows; r++) y[r] = y[r] > clip ? clip : y[r] < -clip ? -clip : y[r];
    }
    if (const Tensor& raw = segment.raw; raw.data) {
      const int64_t column = item.head * out.shape[3] + item.first_dim;
      write(raw, offset_of(raw, b, t, column), raw.stride[2], rows, y);
    }
    if (segment.norm.weight.data) {
      round_to(out.dtype, rows, y);
      normalise_head(segment.norm, norm_weight, norm_bias, rows, y);
    }
    rotate_and_store(*job.projection, segment, token, item.head, item.first_dim, rows, y, buffer);
  }
}

// The steps from a norm over all heads on, for a token of `product`: [B, T, heads * D]. `scratch`
// has room for three times that width.
void finish_heads(const Projection& p, const Segment& segment, const Tensor& product, int64_t token,
                  float* scratch) {
  const int64_t width = product.shape[2], D = segment.out.shape[3];
  float *y = scratch, *weight = y + width, *bias = weight + width;
  read(product, token * width, 1, width, y);
  read_or_zeros(segment.norm.weight, 0, width, weight);
  read_or_zeros(segment.norm.bias, 0, width, bias);
  normalise_head(segment.norm, weight, bias, width, y);
  for (int64_t head = 0; head < width / D; head++) {
    rotate_and_store(p, segment, token, head, 0, D, y + head * D, weight);
  }
}

}  // namespace
}  // namespace nf4fuse
