// Converts one token of x to int16, chunk by chunk, in the order in which weights leave the
// decoder.
//
// x[k] = integer * step * gain. A chunk's step is as fine as two limits allow, and the token's gain
// is a power of two that keeps steps far from both ends of the float range. Maxima and sums are
// taken on integers, so no result depends on how the compiler vectorises a loop.
#pragma once

#include "stages/input.h"
#include "stages/lora.h"
#include "stages/weights.h"

namespace nf4fuse {
namespace {

// Winograd's form adds a weight to an input, and the sum must fit int16.
constexpr int kLargestInput = 32767 - kTopLevel;
// A chunk's integer magnitudes add up to no more than this, so its product fits int32.
constexpr int kLargestTotal = 0x7fffffff / kTopLevel;

// Scales the row so that its largest value is near 1, and returns the gain that undoes it.
// A row with a NaN or an infinity becomes zeros with a gain of NaN.
float normalise(float* row, int64_t K) {
  const uint32_t largest = largest_magnitude(row, K);
  if (largest >= kInfinity) {
    for (int64_t k = 0; k < K; k++) row[k] = 0;
    return __builtin_nanf("");
  }
  const uint32_t exponent = least(greatest(largest >> 23, 1u), 253u);
  const auto inverse = bit_cast<float>((254 - exponent) << 23);
  for (int64_t k = 0; k < K; k++) row[k] *= inverse;
  return bit_cast<float>(exponent << 23);
}

// For up to kClasses chunks: what each is multiplied by before it is rounded. Each step is done for
// all of them, since within one chunk it would wait for the step before.
template <int Chunk>
NF4FUSE_INLINE void find_factors(const float* __restrict values, int count,
                                 float* __restrict factors) {
  int32_t totals[kClasses];
  for (int c = 0; c < kClasses; c++) factors[c] = totals[c] = 1;
  for (int c = 0; c < count; c++) {
    factors[c] = bit_cast<float>(largest_magnitude(values + c * Chunk, Chunk));
  }
  for (int c = 0; c < kClasses; c++) factors[c] = kLargestInput / greatest(factors[c], 0x1p-80f);
  for (int c = 0; c < count; c++) {
    int32_t total = Chunk;  // covers the truncation
    for (int i = 0; i < Chunk; i++) {
      total += static_cast<int32_t>(__builtin_fabsf(values[c * Chunk + i]) * factors[c]);
    }
    totals[c] = total;
  }
  for (int c = 0; c < kClasses; c++) {  // rounding adds at most Chunk / 2 more
    factors[c] *= least(1.0f, static_cast<float>(kLargestTotal - Chunk) / totals[c]);
  }
}

// The worth of one unit of a chunk's product with kLevels.
NF4FUSE_INLINE float step_of(float factor) { return 1 / (factor * kLevelsPerUnit); }

// Where four consecutive vectors, once transposed, have their i-th piece of 32 weights.
template <class Isa>
constexpr int lane_of_piece(int i) {
  constexpr int kPiecesAVector = (Isa::kLanes + 3) / 4;
  return i / kPiecesAVector + 4 * (i % kPiecesAVector);
}

// The row kernel has a piece in each lane: pairs are [piece / lanes][pair][token][lane].
template <class Isa>
NF4FUSE_INLINE int64_t row_slot(uint64_t piece, int64_t tokens) {
  return piece / Isa::kLanes * Isa::kLanes * 16 * tokens + lane_of_piece<Isa>(piece % Isa::kLanes);
}

template <class Isa, int Chunk>
void convert_for_rows(const Job& job, int64_t token, const float* row, const float* factors) {
  constexpr int kLanes = Isa::kLanes, kPieces = Chunk / 32;
  const int64_t slot = token * job.padded_chunks, pieces = job.chunks * kPieces;
  for (int64_t c = 0; c < job.chunks; c++) job.steps[slot + c] = step_of(factors[c]);
  alignas(64) int32_t pairs[kLanes][16] = {};
  for (int64_t first = 0; first < pieces; first += kLanes) {
    for (int64_t piece = first; piece < least(first + kLanes, pieces); piece++) {
      int32_t* own = pairs[lane_of_piece<Isa>(piece - first)];
      Isa::round_to_pairs(row + 32 * piece, factors[piece / kPieces], own);
    }
    int32_t* to = job.pairs + row_slot<Isa>(first, job.tokens) + token * kLanes;
    for (int p = 0; p < 16; p += 4) {
      typename Isa::Float columns[4];
      load_columns<Isa>(reinterpret_cast<float*>(pairs[0] + p), 16, kLanes, columns);
      NF4FUSE_UNROLL for (int j = 0; j < 4; j++) {
        __builtin_memcpy(to + (p + j) * job.tokens * kLanes, &columns[j], sizeof(columns[j]));
      }
    }
  }
}

// The tiled kernel visits chunks class by class: 0, 16, 32, ..., 1, 17, 33, ...
NF4FUSE_INLINE int64_t next_chunk(int64_t chunk, int64_t chunks) {
  return chunk + kClasses < chunks ? chunk + kClasses : chunk % kClasses + 1;
}

// Where a token's visit-th chunk lies: [panel][token][chunk of the panel], a stream per panel.
NF4FUSE_INLINE int64_t tiled_slot(const Job& job, int64_t visit, int64_t token) {
  return (visit / kPanelChunks * job.tokens + token) * kPanelChunks + visit % kPanelChunks;
}

// Minus the sum of even pairs times odd pairs, modulo 2^32.
template <int Chunk>
NF4FUSE_INLINE int32_t cross_term(const int32_t* pairs) {
  uint32_t sum = 0;
  // Unrolled, GCC would not vectorise it.
  _Pragma("GCC unroll 1") for (int p = 0; p < Chunk / 2; p += 2) {
    const int32_t a = pairs[p], b = pairs[p + 1];
    sum -= static_cast<int16_t>(a) * static_cast<int16_t>(b) + (a >> 16) * (b >> 16);
  }
  return sum;
}

template <class Isa, int Chunk>
void convert_for_tiles(const Job& job, int64_t token, const float* row, const float* factors) {
  for (int64_t visit = 0, c = 0; visit < job.chunks; visit++, c = next_chunk(c, job.chunks)) {
    const int64_t slot = tiled_slot(job, visit, token);
    int32_t* pairs = job.pairs + slot * (Chunk / 2);
    job.steps[slot] = step_of(factors[c]);
    for (int i = 0; i < Chunk; i += 32) {
      Isa::round_to_pairs(row + c * Chunk + i, factors[c], pairs + i / 2);
    }
    if (job.method == Method::kWinograd) job.crosses[slot] = cross_term<Chunk>(pairs);
  }
}

template <class Isa, int Chunk>
void convert_chunks(const Job& job, int64_t token, const float* row, float* factors) {
  for (int64_t c = 0; c < job.chunks; c += kClasses) {
    find_factors<Chunk>(row + c * Chunk, least<int64_t>(kClasses, job.chunks - c), factors + c);
  }
  if (job.method == Method::kRow) return convert_for_rows<Isa, Chunk>(job, token, row, factors);
  convert_for_tiles<Isa, Chunk>(job, token, row, factors);
}

// Computes those ranks of the token's LoRAs. Whoever has the first also converts the token.
template <class Isa>
void convert(const Job& job, int64_t token, Ranks ranks, float* row) {
  float* buffer = row + (job.K + kClasses - 1) / kClasses * kClasses;
  if (job.in_floats && ranks.first == 0) row = job.floats + token * job.K;
  if (job.tokens == 1) prefetch_downs(*job.projection, ranks);
  read_input<Isa>(*job.projection, token, row, buffer);
  float* low = job.lows + token * job.first_rank[job.projection->num_segments];
  project_down<Isa>(*job.projection, token, ranks, row, buffer, low);
  if (ranks.first > 0) return;
  job.gains[token] = job.method == Method::kDense ? 1 : normalise(row, job.K);
  if (job.in_floats) return;
  (job.chunk == 64 ? convert_chunks<Isa, 64> : convert_chunks<Isa, 32>)(job, token, row, buffer);
}

}  // namespace
}  // namespace nf4fuse
