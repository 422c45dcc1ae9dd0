// LoRA's two small products, in float32: x @ down.T once a token, and then @ up.T once an item.
#pragma once

#include "hashing.h"
#include "stages/product_dense.h"
#include "stages/product_floats.h"
#include "stages/weights.h"

namespace nf4fuse {
namespace {

// Copies `count` values of a token, which start at column `first`, with 0 for the dropped ones.
void drop(const Lora& lora, int64_t token, int64_t first, int64_t count, const float* from,
          float* to) {
  const uint32_t threshold = lora.threshold;
  uint32_t counter =
      scramble(lora.seed + uint32_t(token) * kHashStride) + uint32_t(first) * kHashStride;
  for (int64_t k = 0; k < count; k++, counter += kHashStride) {
    // As in torch, a dropped NaN stays one.
    to[k] = from[k] * (scramble(counter) >> 8 >= threshold ? 1.0f : 0.0f);
  }
}

// Calls body(lora, its own ranks, the place of its rank 0) for each LoRA that has some of `ranks`.
template <class Body>
NF4FUSE_INLINE void for_each_lora(const Projection& p, Ranks ranks, const Body& body) {
  int64_t place = 0;
  for (const Segment* segment = p.segments; segment != p.segments + p.num_segments; segment++) {
    for (const Lora* lora = segment->loras; lora != segment->loras + segment->num_loras; lora++) {
      const int64_t rank = lora->down.shape[0];
      const Ranks own{greatest<int64_t>(ranks.first - place, 0), least(ranks.end - place, rank)};
      if (own.first < own.end) body(*lora, own, place);
      place += rank;
    }
  }
}

void prefetch_downs(const Projection& p, Ranks ranks) {
  constexpr int64_t kMostBytes = 1 << 15;  // by then the CPU follows the streams itself
  for_each_lora(p, ranks, [](const Lora& lora, Ranks own, int64_t) {
    const int64_t row = lora.down.stride[0] * size_of(lora.down.dtype);
    const int64_t end = least(own.end * row, own.first * row + kMostBytes);
    for (int64_t at = own.first * row; at < end; at += 64) prefetch(lora.down.data, at);
  });
}

// Fills those ranks of `low`, a row of job.lows, from that token's input x.
template <class Isa>
void project_down(const Projection& p, int64_t token, Ranks ranks, const float* x, float* buffer,
                  float* low) {
  constexpr int kRows = Isa::kLanes == kClasses ? 8 : 4;  // enough sums to hide their latency
  const int64_t K = p.x.shape[2];
  for_each_lora(p, ranks, [&](const Lora& lora, Ranks own, int64_t place) {
    if (lora.threshold) drop(lora, token, 0, K, x, buffer);
    const float* kept = lora.threshold ? buffer : x;
    with_format(lora.down.dtype, [&](auto format) {
      using Stored = typename decltype(format)::Stored;
      const auto* down = static_cast<const Stored*>(lora.down.data);
      for (int64_t j = own.first; j < own.end; j += kRows) {
        const Stored* rows[kRows];
        float sums[kRows];
        for (int r = 0; r < kRows; r++) {
          rows[r] = down + least(j + r, own.end - 1) * lora.down.stride[0];
        }
        multiply_dense<Isa, decltype(format), 1>(format, rows, kept, K, false, sums, 0);
        for (int r = 0; r < least<int64_t>(kRows, own.end - j); r++) {
          low[place + j + r] = sums[r] * lora.scale;
        }
      }
    });
  });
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
template <class Isa>
void stage_ups(const Item& item, const Scratch& scratch) {
  float* to = scratch.ups;
  for (int i = 0; i < item.segment->num_loras; i++) {
    const Tensor& up = item.segment->loras[i].up;
    const int64_t first = item.first_row * up.stride[0];
    int64_t j = 0;
    const bool is_plain =
        up.dtype == DType::kFloat32 && up.stride[1] == 1 && item.rows % kClasses == 0;
    for (; is_plain && j + 4 <= up.shape[1]; j += 4, to += 4 * scratch.tile_stride) {
      for (int64_t r = 0; r < item.rows; r += Isa::kLanes) {
        const float* from = static_cast<const float*>(up.data) + first + r * up.stride[0] + j;
        typename Isa::Float columns[4];
        load_columns<Isa>(from, up.stride[0], Isa::kLanes, columns);
        NF4FUSE_UNROLL for (int c = 0; c < 4; c++) {
          Isa::store(to + c * scratch.tile_stride + r, columns[c]);
        }
      }
    }
    for (; j < up.shape[1]; j++, to += scratch.tile_stride) {
      read(up, first + j * up.stride[1], up.stride[0], item.rows, to);
      for (int64_t r = item.rows; r % kClasses; r++) to[r] = 0;
    }
  }
}

// Fills scratch.terms with what the LoRAs add to the item's rows, for some tokens.
template <class Isa>
void project_up(const Job& job, const Item& item, const Scratch& scratch, int64_t first_token,
                int64_t tokens) {
  const Projection& p = *job.projection;
  const int64_t* first_rank = job.first_rank + (item.segment - p.segments);
  const int64_t all_ranks = job.first_rank[p.num_segments];
  const float* lows = job.lows + first_token * all_ranks + first_rank[0];
  const int64_t ranks = first_rank[1] - first_rank[0];
  const Product product{lows, all_ranks, scratch.terms, scratch.tile_stride, 0, ranks};
  multiply_all<Isa>(product, {scratch.ups, scratch.tile_stride}, tokens, item.rows);
}

}  // namespace
}  // namespace nf4fuse
