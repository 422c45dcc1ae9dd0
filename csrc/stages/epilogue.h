// Finishes an item's fp32 tile while it is in cache: bias, rotary, and the store.
#pragma once

#include "stages/numbers.h"

namespace nf4fuse {
namespace {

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

void rotate_head(const Projection& p, int64_t b, int64_t t, float* head, float* buffer) {
  const int64_t pairs = p.cos.shape[2];
  float* cos = buffer;
  float* sin = buffer + pairs;
  read(p.cos, b * p.cos.stride[0] + t * p.cos.stride[1], p.cos.stride[2], pairs, cos);
  read(p.sin, b * p.sin.stride[0] + t * p.sin.stride[1], p.sin.stride[2], pairs, sin);
  if (p.interleaved) {
    rotate<2>(head, head + 1, cos, sin, pairs);
  } else {
    rotate<1>(head, head + pairs, cos, sin, pairs);
  }
}

void finish(const Job& job, const Item& item, const Scratch& scratch) {
  const Segment& segment = *item.segment;
  const Tensor& out = segment.out;
  const int64_t rows = item.rows, T = out.shape[2];
  float* __restrict bias = scratch.row;
  if (segment.bias.data) {
    const int64_t stride = segment.bias.stride[0];
    read(segment.bias, item.first_row * stride, stride, rows, bias);
  } else {
    for (int64_t r = 0; r < rows; r++) bias[r] = 0;
  }

  for (int64_t i = 0; i < item.tokens; i++) {
    const int64_t token = item.first_token + i, b = token / T, t = token % T;
    const float gain = job.gains[token];
    float* __restrict y = scratch.tile + i * scratch.tile_stride;
    for (int64_t r = 0; r < rows; r++) y[r] = y[r] * gain + bias[r];
    if (segment.rotates) {
      round_to(out.dtype, rows, y);  // as a separate linear would, so that fusing changes no bit
      rotate_head(*job.projection, b, t, y, scratch.row + scratch.tile_stride);
    }
    const int64_t offset = b * out.stride[0] + item.head * out.stride[1] + t * out.stride[2];
    write(out, offset + item.first_dim * out.stride[3], out.stride[3], rows, y);
  }
}

}  // namespace
}  // namespace nf4fuse
