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

// Writes Chunk / 2 pairs, and returns the worth of one unit of their product with kLevels.
template <class Isa, int Chunk>
NF4FUSE_INLINE float quantize_chunk(const float* __restrict values, int32_t* __restrict pairs) {
  const float largest = greatest(bit_cast<float>(largest_magnitude(values, Chunk)), 0x1p-80f);
  float factor = kLargestInput / largest;
  int32_t total = Chunk;  // covers the truncation
  for (int i = 0; i < Chunk; i++)
    total += static_cast<int32_t>(__builtin_fabsf(values[i]) * factor);
  // Rounding adds at most Chunk / 2 more.
  factor *= least(1.0f, static_cast<float>(kLargestTotal - Chunk) / total);
  for (int i = 0; i < Chunk; i += 32) Isa::round_to_pairs(values + i, factor, pairs + i / 2);
  return 1 / (factor * kLevelsPerUnit);
}

// Where four consecutive vectors, once transposed, have their i-th piece of 32 weights.
template <class Isa>
constexpr int lane_of_piece(int i) {
  constexpr int kPiecesAVector = (Isa::kLanes + 3) / 4;
  return i / kPiecesAVector + 4 * (i % kPiecesAVector);
}

// The row kernel has a piece in each lane: pairs are [token][piece / lanes][pair][lane].
template <class Isa>
NF4FUSE_INLINE int64_t row_slot(int64_t piece) {
  return piece / Isa::kLanes * Isa::kLanes * 16 + lane_of_piece<Isa>(piece % Isa::kLanes);
}

template <class Isa, int Chunk>
void convert_for_rows(const Job& job, int64_t token, const float* row) {
  constexpr int kLanes = Isa::kLanes, kPieces = Chunk / 32;
  for (int64_t c = 0; c < job.chunks; c++) {
    const int64_t slot = token * job.padded_chunks + c;
    int32_t pairs[Chunk / 2];
    job.steps[slot] = quantize_chunk<Isa, Chunk>(row + c * Chunk, pairs);
    for (int i = 0; i < kPieces; i++) {
      int32_t* lane = job.pairs + row_slot<Isa>(slot * kPieces + i);
      for (int p = 0; p < 16; p++) lane[p * kLanes] = pairs[16 * i + p];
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
  for (int p = 0; p < Chunk / 2; p += 2) {
    const int32_t a = pairs[p], b = pairs[p + 1];
    sum -= static_cast<int16_t>(a) * static_cast<int16_t>(b) + (a >> 16) * (b >> 16);
  }
  return sum;
}

template <class Isa, int Chunk>
void convert_for_tiles(const Job& job, int64_t token, const float* row) {
  for (int64_t visit = 0, c = 0; visit < job.chunks; visit++, c = next_chunk(c, job.chunks)) {
    const int64_t slot = tiled_slot(job, visit, token);
    int32_t* pairs = job.pairs + slot * (Chunk / 2);
    job.steps[slot] = quantize_chunk<Isa, Chunk>(row + c * Chunk, pairs);
    if (job.method == Method::kWinograd) job.crosses[slot] = cross_term<Chunk>(pairs);
  }
}

template <class Isa>
void convert(const Job& job, int64_t token, float* row) {
  float* buffer = row + (job.K + kClasses - 1) / kClasses * kClasses;
  if (job.in_floats) row = job.floats + token * job.K;
  read_input<Isa>(*job.projection, token, row, buffer);
  project_down(job, token, row, buffer);
  job.gains[token] = job.method == Method::kDense ? 1 : normalise(row, job.K);

  if (job.method == Method::kRow) {
    (job.chunk == 64 ? convert_for_rows<Isa, 64> : convert_for_rows<Isa, 32>)(job, token, row);
  } else if (!job.in_floats) {
    (job.chunk == 64 ? convert_for_tiles<Isa, 64> : convert_for_tiles<Isa, 32>)(job, token, row);
  }
}

}  // namespace
}  // namespace nf4fuse
