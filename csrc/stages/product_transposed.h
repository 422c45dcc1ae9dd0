// grad @ decode(W), on the register tile of product_tiled.h. A lane holds a column of W.
//
// The sum runs over W's rows, and each of those has another scale. So the scales are folded into
// the weights as they are decoded: 64 rows of a column become int16, with a step of their own. A
// row's overall size moves to the gradient first, so that a large row costs its neighbours no bits.
#pragma once

#include "backward_job.h"
#include "stages/product_tiled.h"

namespace nf4fuse {
namespace {

float row_size(const Weight& w, int64_t row) {
  const int64_t chunk = chunk_of(w);
  double sum = 0;
  for (int64_t k = 0; k < w.columns; k += chunk) {
    const double scale = block_scale(w, (row * w.columns + k) >> w.block_shift);
    sum += scale * scale;
  }
  return __builtin_sqrt(sum * chunk / w.columns);
}

// Up to kRowChunk rows of one weight.
struct RowChunk {
  const Weight& weight;
  int64_t first;
  int rows;
  const float* sizes;

  static RowChunk of(const BackwardJob& job, int64_t chunk) {
    const int64_t row = chunk * kRowChunk;
    int s = 0;
    while (row >= job.first_row[s + 1]) s++;
    const Segment& segment = job.product.projection->segments[s];
    const int64_t first = row - job.first_row[s];
    const int rows = least<int64_t>(kRowChunk, segment.out.shape[3] - first);
    return {segment.weight, segment.first_row + first, rows, job.row_sizes + row};
  }
};

// Asks for the next panel's codes and scales, a row at each step. No CPU foresees that stride.
struct RowPrefetcher {
  int64_t positions[kPanelChunks];  // flat, of each chunk's next row
  const Weight* weights[kPanelChunks];
  int chunks = 0;
  int turn = 0;

  void add(const RowChunk& chunk, int64_t column) {
    weights[chunks] = &chunk.weight;
    positions[chunks++] = chunk.first * chunk.weight.columns + column;
  }

  NF4FUSE_INLINE void step() {
    if (turn >= chunks * kRowChunk) return;
    const Weight& weight = *weights[turn / kRowChunk];
    int64_t& position = positions[turn++ / kRowChunk];
    prefetch(weight.packed, position >> 1);
    prefetch_scale(weight, position);
    position += weight.columns;
  }
};

// Fills in what each row's codes are multiplied by, in the block of that column.
NF4FUSE_INLINE void read_factors(const RowChunk& chunk, int64_t column, float* __restrict factors) {
  const Weight& w = chunk.weight;
  for (int r = 0; r < kRowChunk; r++) factors[r] = 0;
  for (int r = 0; r < chunk.rows; r++) {
    factors[r] = block_scale(w, ((chunk.first + r) * w.columns + column) >> w.block_shift);
  }
  for (int r = 0; r < kRowChunk; r++) factors[r] /= greatest(chunk.sizes[r], 0x1p-126f);
}

// `order` has the two rows of each pair. `steps` gets a value for each column.
template <class Isa, bool Winograd, int Vectors>
void decode_columns(const RowChunk& chunk, int64_t first_column, const int32_t* order,
                    DecodedChunk<Isa, kRowChunk, Vectors>& out, float* steps) {
  using Int = typename Isa::Int;
  using Float = typename Isa::Float;
  const Weight& w = chunk.weight;
  const int64_t block = chunk_of(w);
  const uint8_t* packed = w.packed + chunk.first * w.columns / 2;
  // Beside 1.5 * 2^23 a float's last bit is worth 1, so its low bits are the rounded integer.
  const auto magic = Isa::broadcast(0x1.8p23f);
  alignas(64) float factors[kRowChunk];
  for (int v = 0; v < Vectors; v++) {
    const int64_t column = first_column + v * Isa::kLanes;
    if (v == 0 || column % block == 0) read_factors(chunk, column, factors);
    Float values[kRowChunk];
    Float largest = Isa::broadcast(0x1p-80f);
    for (int r = 0; r < kRowChunk; r++) {
      const uint8_t* bytes = packed + least(r, chunk.rows - 1) * (w.columns >> 1);
      values[r] = Isa::decode_floats(bytes, column) * factors[r];
      const Float size = bit_cast<Float>(bit_cast<Int>(values[r]) & 0x7fffffff);
      largest = size > largest ? size : largest;
    }
    const Float unit = static_cast<float>(kTopLevel) / largest;
    Isa::store(steps + v * Isa::kLanes,
               kLevelsPerUnit / unit);  // the gradient's step divides by it
    const auto rounded = [&](int row) { return bit_cast<Int>(Isa::fma(values[row], unit, magic)); };
    for (int p = 0; p < kRowChunk / 2; p++) {
      const Int pairs = (rounded(order[p] & 0xffff) & 0xffff) | rounded(order[p] >> 16) << 16;
      alignas(64) int32_t stored[Isa::kLanes];
      __builtin_memcpy(stored, &pairs, sizeof(pairs));
      out.pairs[p][v] = Isa::load(stored);
    }
    if constexpr (Winograd) {
      Int cross{};
      for (int p = 0; p < kRowChunk / 2; p += 2)
        Isa::dot(cross, out.pairs[p][v], out.pairs[p + 1][v]);
      out.cross[v] = Isa::negate(cross);
    }
  }
  out.scales = steps;
}

// Fills `sums`, whose rows are kItemRows apart, for Vectors vectors of the patch's columns.
template <class Isa, bool Winograd, int Vectors>
void multiply_columns(const BackwardJob& job, const Patch& patch, int64_t column,
                      const int32_t* order, float* sums) {
  const int64_t chunks = job.product.chunks;
  DecodedChunk<Isa, kRowChunk, Vectors> panel[kPanelChunks];
  alignas(64) float steps[kPanelChunks][Vectors * Isa::kLanes];
  for (int64_t visit = 0, chunk = 0; visit < chunks; visit += kPanelChunks) {
    const int count = least<int64_t>(kPanelChunks, chunks - visit);
    for (int c = 0; c < count; c++, chunk = next_chunk(chunk, chunks)) {
      decode_columns<Isa, Winograd>(RowChunk::of(job, chunk), column, order, panel[c], steps[c]);
      panel[c].opens_class = visit + c == 0;  // one running sum takes all chunks
      panel[c].closes_class = false;
    }
    RowPrefetcher prefetcher;
    const int64_t left = least<int64_t>(kPanelChunks, chunks - visit - count);
    for (int64_t c = 0, next = chunk; c < left; c++, next = next_chunk(next, chunks)) {
      prefetcher.add(RowChunk::of(job, next), column);
    }
    for (int64_t t = 0; t < patch.tokens; t += Isa::kTileTokens) {
      float* own = sums + t * kItemRows;
      const TileAt at{tiled_slot(job.product, visit, patch.first_token + t), own, own, kItemRows};
      multiply_tile<Isa, kRowChunk, Winograd>(job.product, panel, count, patch.tokens - t, at,
                                              prefetcher);
    }
  }
}

// Fills `sums`, [tokens, kItemRows], without the tokens' gains. The patch has 32 or 64 columns.
template <class Isa, bool Winograd>
void product_transposed(const BackwardJob& job, const Patch& patch, float* sums) {
  // Each instruction set pairs the gradients in its own order. Rounding their places shows it.
  alignas(64) float places[kRowChunk];
  alignas(64) int32_t order[kRowChunk / 2];
  for (int r = 0; r < kRowChunk; r++) places[r] = r;
  for (int r = 0; r < kRowChunk; r += 32) Isa::round_to_pairs(places + r, 1, order + r / 2);

  constexpr int kStrip = kStripVectors * Isa::kLanes;
  if constexpr (kStrip > 32) {
    if (patch.columns == 32) {
      return multiply_columns<Isa, Winograd, 32 / Isa::kLanes>(job, patch, patch.first_column,
                                                               order, sums);
    }
  }
  for (int64_t k = 0; k < patch.columns; k += kStrip) {
    multiply_columns<Isa, Winograd, kStripVectors>(job, patch, patch.first_column + k, order,
                                                   sums + k);
  }
}

}  // namespace
}  // namespace nf4fuse
