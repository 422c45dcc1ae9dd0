// The product for one to four tokens, which memory bounds: weights are read as one stream, a row
// at a time, and decoded in registers.
//
// A lane holds a piece of 32 weights, so no sum runs across a vector. The pieces of kLanes chunks
// become one vector of chunk sums, which meet their scales as those lie in memory: lane l of the
// float accumulator is the partial sum of class l. A row's last chunks may not fill a vector, so
// for them a lane holds a row.
#pragma once

#include "stages/prologue.h"

namespace nf4fuse {
namespace {

// Each token's exact sums over a piece in each lane. `read` gives a vector of inputs, from the pair
// at `slot` on.
template <class Isa, int Chunk, int Tokens, class Read>
NF4FUSE_INLINE void sum_pieces(const Job& job, typename Isa::Int (&codes)[4], int64_t slot,
                               const Read& read, typename Isa::Int (&sums)[Tokens]) {
  using Int = typename Isa::Int;
  constexpr int kChains = Tokens <= 2 ? 2 : 1;  // to cover the dot's latency
  Int chains[Tokens][kChains] = {};
  const int32_t* x[Tokens];
  NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
    x[t] = job.pairs + t * job.padded_chunks * (Chunk / 2) + slot;
    asm("" : "+r"(x[t]));  // or GCC keeps every address that derives from it on the stack
  }
  Isa::transpose_codes(codes);
  NF4FUSE_UNROLL for (int j = 0; j < 4; j++) {
    Int w[4];
    Isa::decode(codes[j], w);
    NF4FUSE_UNROLL for (int p = 0; p < 4; p++) {
      NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
        Isa::dot(chains[t][p % kChains], w[p], read(x[t] + (4 * j + p) * Isa::kLanes));
      }
    }
  }
  NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
    sums[t] = kChains == 1 ? chains[t][0] : Isa::add(chains[t][0], chains[t][kChains - 1]);
  }
}

// Adds kLanes chunks of a row, from chunk `first`, to each token's partial sums.
template <class Isa, int Chunk, int Tokens>
NF4FUSE_INLINE void add_along(const Job& job, const uint8_t* row, const float* scales,
                              int64_t first, typename Isa::Float (&partial)[Tokens]) {
  constexpr int kLanes = Isa::kLanes, kBytes = 4 * kLanes;
  typename Isa::Int codes[4], halves[2][Tokens];
  NF4FUSE_UNROLL for (int half = 0; half < Chunk / 32; half++) {
    const int64_t offset = first * (Chunk / 2) + half * 16 * kLanes;  // in bytes, and in pairs
    NF4FUSE_UNROLL for (int j = 0; j < 4; j++) {
      if (j * kBytes % 64 == 0) prefetch(row + offset, Isa::kPrefetchBytes + j * kBytes);
      codes[j] = Isa::load_bytes(row + offset + j * kBytes);
    }
    const auto read = [](const int32_t* x) { return Isa::load(x); };
    sum_pieces<Isa, Chunk>(job, codes, offset, read, halves[half]);
  }
  const auto scale = Isa::load(scales + first);
  NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
    const auto sums =
        Chunk == 64 ? Isa::add_neighbours(halves[0][t], halves[1][t]) : Isa::in_order(halves[0][t]);
    const auto step = Isa::load(job.steps + t * job.padded_chunks + first);
    partial[t] = Isa::fma(Isa::to_float(sums) * scale, step, partial[t]);
  }
}

// Adds one chunk of `rows` rows to each token's partial sums of its class.
template <class Isa, int Chunk, int Tokens>
__attribute__((noinline)) void add_across(const Job& job, const uint8_t* bytes, const float* scales,
                                          int rows, int64_t chunk,
                                          typename Isa::Float (&partial)[Tokens]) {
  constexpr int kLanes = Isa::kLanes;
  typename Isa::Int codes[4], halves[2][Tokens] = {};
  NF4FUSE_UNROLL for (int half = 0; half < Chunk / 32; half++) {
    const int64_t piece = chunk * (Chunk / 32) + half;
    NF4FUSE_UNROLL for (int j = 0; j < 4; j++) {
      codes[j] = Isa::load_rows(bytes + 16 * piece, job.K / 2, j, rows);
    }
    const auto read = [](const int32_t* x) { return Isa::broadcast(*x); };
    sum_pieces<Isa, Chunk>(job, codes, row_slot<Isa>(piece), read, halves[half]);
  }
  typename Isa::Float scale;
  if constexpr (kLanes == 1) {
    scale = scales[chunk];
  } else {
    NF4FUSE_UNROLL for (int r = 0; r < kLanes; r++) {
      scale[r] = scales[least(r, rows - 1) * job.chunks + chunk];
    }
  }
  NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
    const auto step = Isa::broadcast(job.steps[t * job.padded_chunks + chunk]);
    const auto sums = Isa::to_float(Isa::add(halves[0][t], halves[1][t]));
    partial[t] = Isa::fma(sums * scale, step, partial[t]);
  }
}

// The totals of up to kLanes rows, for each token.
template <class Isa, int Chunk, int Tokens>
NF4FUSE_INLINE void multiply_rows(const Job& job, const Weight& weight, int64_t row, int rows,
                                  const Scratch& scratch, float* out) {
  using Float = typename Isa::Float;
  constexpr int kLanes = Isa::kLanes, kVectors = kClasses / kLanes;
  const int64_t stride = job.K / 2, whole = job.chunks / kLanes * kLanes;
  const uint8_t* bytes = weight.packed + row * stride;

  alignas(64) float partials[Tokens][kLanes][kClasses];
  const float* scales =
      chunk_scales<Isa, Chunk>(weight, row * job.chunks, rows * job.chunks, scratch.scales);
  for (int r = 0; r < rows; r++) {
    Float partial[kVectors][Tokens] = {};
    for (int64_t group = 0; group < job.chunks; group += kClasses) {
      prefetch_scale(weight, (row + r) * job.K + group * Chunk + 4 * Isa::kPrefetchBytes);
      for (int v = 0; v < kVectors && group + v * kLanes < whole; v++) {
        add_along<Isa, Chunk>(job, bytes + r * stride, scales + r * job.chunks, group + v * kLanes,
                              partial[v]);
      }
    }
    for (int64_t at = whole * (Chunk / 2); at < stride; at += 64) {
      prefetch(bytes + r * stride + at, Isa::kPrefetchBytes);
    }
    for (int t = 0; t < Tokens; t++) {
      for (int v = 0; v < kVectors; v++) Isa::store(&partials[t][r][v * kLanes], partial[v][t]);
    }
  }

  Float classes[kClasses][Tokens];  // a row in each lane
  for (int t = 0; t < Tokens; t++) {
    NF4FUSE_UNROLL for (int c = 0; c < kClasses; c += 4) {
      Float four[4];
      load_columns<Isa>(&partials[t][0][c], kClasses, rows, four);
      NF4FUSE_UNROLL for (int j = 0; j < 4; j++) classes[c + j][t] = four[j];
    }
  }
  for (int64_t chunk = whole; chunk < job.chunks; chunk++) {
    add_across<Isa, Chunk>(job, bytes, scales, rows, chunk, classes[chunk % kClasses]);
  }
  for (int t = 0; t < Tokens; t++) {
    Float total = {};
    NF4FUSE_UNROLL for (int c = 0; c < kClasses; c++) total = total + classes[c][t];
    Isa::store(out + t * scratch.tile_stride, total);
  }
}

template <class Isa, int Chunk, int Tokens = kRowTokens>
void product_row(const Job& shared_job, const Item& item, const Scratch& scratch) {
  if constexpr (Tokens > 1) {
    if (item.tokens < Tokens) return product_row<Isa, Chunk, Tokens - 1>(shared_job, item, scratch);
  }
  // Copies, which the compiler knows that no store changes.
  const Job job = shared_job;
  const Weight weight = item.segment->weight;
  for (int64_t first = 0; first < item.rows; first += Isa::kLanes) {
    const int rows = least<int64_t>(Isa::kLanes, item.rows - first);
    multiply_rows<Isa, Chunk, Tokens>(job, weight, item.first_row + first, rows, scratch,
                                      scratch.tile + first);
  }
}

}  // namespace
}  // namespace nf4fuse
