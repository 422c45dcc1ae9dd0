// LoRA's two small products, in float32: x @ down.T once a token, and then @ up.T once an item.
#pragma once

#include "stages/numbers.h"

namespace nf4fuse {
namespace {

// Fills a token's row of job.lows from its input x.
void project_down(const Job& job, int64_t token, const float* x, float* buffer) {
  const Projection& p = *job.projection;
  float* low = job.lows + token * job.first_rank[p.num_segments];
  for (const Segment* segment = p.segments; segment != p.segments + p.num_segments; segment++) {
    for (const Lora* lora = segment->loras; lora != segment->loras + segment->num_loras; lora++) {
      const Tensor& down = lora->down;
      for (int64_t j = 0; j < down.shape[0]; j++) {
        read(down, j * down.stride[0], down.stride[1], job.K, buffer);
        *low++ = dot_floats(x, buffer, job.K) * lora->scale;
      }
    }
  }
}

// Asks for the item's rows of `up`, which then arrive during its product.
void prefetch_ups(const Item& item) {
  for (int i = 0; i < item.segment->num_loras; i++) {
    const Tensor& up = item.segment->loras[i].up;
    const int64_t row = up.shape[1] * size_of(up.dtype);
    for (int64_t at = 0; at < item.rows * row; at += 64)
      prefetch(up.data, item.first_row * row + at);
  }
}

// Transposes those rows into scratch.ups, so that no sum runs across a vector.
void stage_ups(const Item& item, const Scratch& scratch) {
  float* to = scratch.ups;
  for (int i = 0; i < item.segment->num_loras; i++) {
    const Tensor& up = item.segment->loras[i].up;
    for (int64_t j = 0; j < up.shape[1]; j++, to += scratch.tile_stride) {
      read(up, item.first_row * up.stride[0] + j * up.stride[1], up.stride[0], item.rows, to);
    }
  }
}

// What the LoRAs add to the item's rows of one token.
void project_up(const Job& job, const Item& item, const Scratch& scratch, int64_t token,
                float* __restrict term) {
  const Projection& p = *job.projection;
  const int64_t* first_rank = job.first_rank + (item.segment - p.segments);
  const float* low = job.lows + token * job.first_rank[p.num_segments] + first_rank[0];
  for (int64_t r = 0; r < item.rows; r++) term[r] = 0;
  for (int64_t j = 0; j < first_rank[1] - first_rank[0]; j++) {
    const float* __restrict up = scratch.ups + j * scratch.tile_stride;
    for (int64_t r = 0; r < item.rows; r++) term[r] += low[j] * up[r];
  }
}

}  // namespace
}  // namespace nf4fuse
