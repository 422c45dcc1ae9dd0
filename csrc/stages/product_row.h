// The product for one to four tokens, which memory bounds: weights are read as one stream, a row
// at a time, and decoded in registers.
//
// A lane holds a piece of 32 weights, so no sum runs across a vector. The pieces of kLanes chunks
// become one vector of chunk sums, which meet their scales as those lie in memory: lane l of the
// float accumulator is the partial sum of class l.
#pragma once

#include "stages/weights.h"

namespace nf4fuse {
namespace {

// Each token's exact sums over kLanes pieces, of which `count` bytes exist.
template <class Isa, int Tokens>
NF4FUSE_INLINE void sum_pieces(const uint8_t* bytes, int count, const int32_t* x, int64_t x_stride,
                               typename Isa::Int (&sums)[Tokens]) {
  using Int = typename Isa::Int;
  constexpr int kBytes = sizeof(Int);
  constexpr int kChains = Tokens <= 2 ? 2 : 1;  // to cover the dot's latency
  Int codes[4], chains[Tokens][kChains] = {};
  NF4FUSE_UNROLL for (int j = 0; j < 4; j++) {
    if (j * kBytes % 64 == 0) prefetch(bytes, Isa::kPrefetchBytes + j * kBytes);
    codes[j] = count > j * kBytes ? Isa::load_bytes(bytes + j * kBytes, count - j * kBytes) : Int{};
  }
  Isa::transpose_codes(codes);
  NF4FUSE_UNROLL for (int j = 0; j < 4; j++) {
    Int w[4];
    Isa::decode(codes[j], w);
    NF4FUSE_UNROLL for (int p = 0; p < 4; p++, x += Isa::kLanes) {
      NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
        Isa::dot(chains[t][p % kChains], w[p], Isa::load(x + t * x_stride));
      }
    }
  }
  NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
    sums[t] = kChains == 1 ? chains[t][0] : Isa::add(chains[t][0], chains[t][kChains - 1]);
  }
}

// Adds `lanes` chunks of a row, from chunk `first`, to each token's partial sums.
template <class Isa, int Chunk, int Tokens>
NF4FUSE_INLINE void add_chunks(const Job& job, const uint8_t* row, const float* scales,
                               int64_t first, int lanes, typename Isa::Float (&partial)[Tokens]) {
  constexpr int kBytes = 16 * Isa::kLanes;  // of one sum_pieces; its input has as many pairs
  const int64_t offset = first * (Chunk / 2), x_stride = job.padded_chunks * (Chunk / 2);
  const int count = lanes * (Chunk / 2);
  typename Isa::Int low[Tokens], high[Tokens] = {};
  sum_pieces<Isa>(row + offset, count, job.pairs + offset, x_stride, low);
  if (count > kBytes) {
    const int64_t next = offset + kBytes;
    sum_pieces<Isa>(row + next, count - kBytes, job.pairs + next, x_stride, high);
  }
  const auto scale = Isa::load_first(scales + first, lanes);
  NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
    const auto sums = Chunk == 64 ? Isa::add_neighbours(low[t], high[t]) : Isa::in_order(low[t]);
    const auto step = Isa::load(job.steps + t * job.padded_chunks + first);
    partial[t] = Isa::fma(Isa::to_float(sums) * scale, step, partial[t]);
  }
}

// Writes the kClasses partial sums of each token, for one row.
template <class Isa, int Chunk, int Tokens>
NF4FUSE_INLINE void multiply_row(const Job& job, const Weight& weight, int64_t row, float* buffer,
                                 float (&partials)[Tokens][kClasses][kClasses], int r) {
  constexpr int kLanes = Isa::kLanes, kVectors = kClasses / kLanes;
  const uint8_t* bytes = weight.packed + row * (job.K / 2);
  const float* scales = chunk_scales<Isa, Chunk>(weight, row * job.chunks, job.chunks, buffer);

  typename Isa::Float partial[kVectors][Tokens] = {};
  for (int64_t group = 0; group < job.chunks; group += kClasses) {
    prefetch_scale(weight, row * job.K + group * Chunk + 4 * Isa::kPrefetchBytes);
    for (int v = 0; v < kVectors; v++) {
      const int64_t first = group + v * kLanes, left = job.chunks - first;
      if (left >= kLanes) {
        add_chunks<Isa, Chunk>(job, bytes, scales, first, kLanes, partial[v]);
      } else if (left > 0) {
        add_chunks<Isa, Chunk>(job, bytes, scales, first, left, partial[v]);
      }
    }
  }
  for (int t = 0; t < Tokens; t++) {
    for (int v = 0; v < kVectors; v++) Isa::store(&partials[t][r][v * kLanes], partial[v][t]);
  }
}

// The totals of kLanes rows, from their [row][class] partial sums.
template <class Isa>
NF4FUSE_INLINE typename Isa::Float add_classes(const float* partials) {
  typename Isa::Float totals = {};
  NF4FUSE_UNROLL for (int c = 0; c < kClasses; c += 4) {
    typename Isa::Float classes[4];
    load_columns<Isa>(partials + c, kClasses, Isa::kLanes, classes);
    NF4FUSE_UNROLL for (int j = 0; j < 4; j++) totals = totals + classes[j];
  }
  return totals;
}

template <class Isa, int Chunk, int Tokens = kRowTokens>
void product_row(const Job& shared_job, const Item& item, const Scratch& scratch) {
  if constexpr (Tokens > 1) {
    if (item.tokens < Tokens) return product_row<Isa, Chunk, Tokens - 1>(shared_job, item, scratch);
  }
  // Copies, which the compiler knows that no store changes.
  const Job job = shared_job;
  const Weight weight = item.segment->weight;
  alignas(64) float partials[Tokens][kClasses][kClasses] = {};  // [token][row][class]
  for (int64_t first = 0; first < item.rows; first += kClasses) {
    for (int r = 0; r < least<int64_t>(kClasses, item.rows - first); r++) {
      multiply_row<Isa, Chunk>(job, weight, item.first_row + first + r, scratch.scales, partials,
                               r);
    }
    for (int t = 0; t < Tokens; t++) {
      for (int r = 0; r < kClasses; r += Isa::kLanes) {
        Isa::store(scratch.tile + t * scratch.tile_stride + first + r,
                   add_classes<Isa>(partials[t][r]));
      }
    }
  }
}

}  // namespace
}  // namespace nf4fuse
