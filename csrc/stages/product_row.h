// The product for a few tokens: weights are read as one stream, a strip of kLanes rows at a time,
// and decoded in registers.
//
// A lane holds a piece of 32 weights, so no sum runs across a vector. The pieces of kLanes chunks
// become one vector of chunk sums, which meet their scales as those lie in memory: lane l of the
// float accumulator is the partial sum of class l. A row's last chunks may not fill a vector, so
// for them a lane holds a row.
//
// With several tokens, loading their inputs takes longer than the arithmetic. So where there are
// registers enough, two strips share each load, and a lane holds a row for all chunks.
#pragma once

#include "stages/prologue.h"

namespace nf4fuse {
namespace {

// The chunks, in whole vectors, whose converted input fills half of a small L1.
constexpr int span_chunks(int chunk, int tokens, int lanes) {
  return greatest(16384 / (2 * chunk * tokens * lanes), 1) * lanes;
}

// Fetches weights in their order in memory, at the pace at which others are multiplied.
template <class Isa, int Chunk>
struct Stream {
  const Weight& weight;
  int64_t position;  // flat, in weights

  // By kLanes chunks.
  NF4FUSE_INLINE void step() {
    NF4FUSE_UNROLL for (int at = 0; at < Isa::kLanes * Chunk / 2; at += 64) {
      prefetch(weight.packed + position / 2, at);
    }
    prefetch_scale(weight, position + 4 * Isa::kPrefetchBytes);  // a strip reads those first
    position += Isa::kLanes * Chunk;
  }
};

// Adds each token's exact sums over a piece in each lane, for Strips sets of pieces that have the
// same inputs. `read` gives a vector of those, from x on.
template <class Isa, int Strips, int Tokens, class Read>
NF4FUSE_INLINE void sum_pieces(typename Isa::Int (&codes)[Strips][4], const int32_t* x,
                               const Read& read, typename Isa::Int (&sums)[Strips][Tokens]) {
  using Int = typename Isa::Int;
  constexpr int kChains = Strips * Tokens <= 2 ? 2 : 1;  // to cover the dot's latency
  Int second[Strips][Tokens] = {};
  asm("" : "+r"(x));  // or GCC keeps every address that derives from it on the stack
  NF4FUSE_UNROLL for (int s = 0; s < Strips; s++) Isa::transpose_codes(codes[s]);
  NF4FUSE_UNROLL for (int j = 0; j < 4; j++) {
    Int w[Strips][4];
    NF4FUSE_UNROLL for (int s = 0; s < Strips; s++) Isa::decode(codes[s][j], w[s]);
    NF4FUSE_UNROLL for (int p = 0; p < 4; p++) {
      NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
        const Int input = read(x + ((4 * j + p) * Tokens + t) * Isa::kLanes);
        NF4FUSE_UNROLL for (int s = 0; s < Strips; s++) {
          Isa::dot(p % kChains ? second[s][t] : sums[s][t], w[s][p], input);
        }
      }
    }
  }
  NF4FUSE_UNROLL for (int s = 0; s < Strips; s++) {
    NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
      if (kChains > 1) sums[s][t] = Isa::add(sums[s][t], second[s][t]);
    }
  }
}

// Adds kLanes chunks of a row, from chunk `first`, to its partial sums: kClasses for each token,
// and kLanes * kClasses apart.
template <class Isa, int Chunk, int Tokens>
NF4FUSE_INLINE void add_along(const Job& job, const uint8_t* row, const float* scales,
                              int64_t first, float* partials) {
  constexpr int kLanes = Isa::kLanes, kBytes = 4 * kLanes;
  typename Isa::Int codes[1][4], halves[2][1][Tokens] = {};
  NF4FUSE_UNROLL for (int half = 0; half < Chunk / 32; half++) {
    const int64_t offset = first * (Chunk / 2) + half * 16 * kLanes;  // in bytes, and in pairs
    NF4FUSE_UNROLL for (int j = 0; j < 4; j++) {
      codes[0][j] = Isa::load_bytes(row + offset + j * kBytes);
    }
    const auto read = [](const int32_t* x) { return Isa::load(x); };
    sum_pieces<Isa>(codes, job.pairs + offset * Tokens, read, halves[half]);
  }
  const auto scale = Isa::load(scales + first);
  NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
    const auto sums = Chunk == 64 ? Isa::add_neighbours(halves[0][0][t], halves[1][0][t])
                                  : Isa::in_order(halves[0][0][t]);
    const auto step = Isa::load(job.steps + t * job.padded_chunks + first);
    float* partial = partials + t * kLanes * kClasses + first % kClasses;
    Isa::store(partial, Isa::fma(Isa::to_float(sums) * scale, step, Isa::load(partial)));
  }
}

// Adds one chunk of Strips strips, of `rows` rows each, to each token's partial sums of its class.
template <class Isa, int Chunk, int Strips, int Tokens>
NF4FUSE_INLINE void add_across(const Job& job, const uint8_t* bytes, const float* scales, int rows,
                               int64_t chunk,
                               typename Isa::Float (&classes)[Strips][kClasses][Tokens]) {
  const int64_t stride = job.K / 2;
  typename Isa::Int codes[Strips][4], sums[Strips][Tokens] = {};
  NF4FUSE_UNROLL for (int half = 0; half < Chunk / 32; half++) {
    const int64_t piece = chunk * (Chunk / 32) + half;
    NF4FUSE_UNROLL for (int s = 0; s < Strips; s++) {
      NF4FUSE_UNROLL for (int j = 0; j < 4; j++) {
        codes[s][j] = Isa::load_rows(bytes + s * rows * stride + 16 * piece, stride, j, rows);
      }
    }
    const auto read = [](const int32_t* x) { return Isa::broadcast(*x); };
    sum_pieces<Isa>(codes, job.pairs + row_slot<Isa>(piece, Tokens), read, sums);
  }
  NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
    const auto step = Isa::broadcast(job.steps[t * job.padded_chunks + chunk]);
    NF4FUSE_UNROLL for (int s = 0; s < Strips; s++) {
      const auto sum = Isa::to_float(sums[s][t]);
      auto& partial = classes[s][chunk % kClasses][t];
      partial = Isa::fma(sum * Isa::load(scales + s * Isa::kLanes), step,
                         chunk < kClasses ? typename Isa::Float{} : partial);
    }
  }
}

// The first `whole` chunks of a strip, into `classes`. All rows pass over one span of the input,
// and then over the next.
template <class Isa, int Chunk, int Tokens>
NF4FUSE_INLINE void sum_along(const Job& job, const uint8_t* bytes, const float* scales, int rows,
                              int64_t whole, Stream<Isa, Chunk>& stream,
                              typename Isa::Float (&classes)[kClasses][Tokens]) {
  using Float = typename Isa::Float;
  constexpr int kLanes = Isa::kLanes, kSpan = span_chunks(Chunk, Tokens, kLanes);
  alignas(64) float partials[Tokens * kLanes * kClasses];
  for (int i = 0; i < Tokens * kClasses; i++) {
    Isa::store(partials + i * kLanes, Isa::pin(Float{}));  // pinned, or GCC calls memset
  }
  for (int64_t span = 0; span < whole; span += kSpan) {
    for (int r = 0; r < rows; r++) {
      for (int64_t first = span; first < least(span + kSpan, whole); first += kLanes) {
        stream.step();
        add_along<Isa, Chunk, Tokens>(job, bytes + r * (job.K / 2), scales + r * job.chunks, first,
                                      partials + r * kClasses);
      }
    }
  }
  for (int t = 0; t < Tokens; t++) {
    for (int c = 0; c < least<int64_t>(whole, kClasses); c += 4) {
      Float four[4];
      load_columns<Isa>(partials + t * kLanes * kClasses + c, kClasses, rows, four);
      NF4FUSE_UNROLL for (int j = 0; j < 4; j++) classes[c + j][t] = four[j];
    }
  }
}

// The totals of Strips strips, for each token. Several must be full. Inlined, its forms would spoil
// each other's registers.
template <class Isa, int Chunk, int Strips, int Tokens>
__attribute__((noinline)) void multiply_rows(const Job& shared_job, const Weight& shared_weight,
                                             int64_t row, int strip_rows, const Scratch& scratch,
                                             float* out) {
  using Float = typename Isa::Float;
  constexpr int kLanes = Isa::kLanes;
  // Copies, which the compiler knows that no store changes.
  const Job job = shared_job;
  const Weight weight = shared_weight;
  const int rows = Strips > 1 ? kLanes : strip_rows;
  const int64_t whole = Strips > 1 ? 0 : job.chunks / kLanes * kLanes;
  const uint8_t* bytes = weight.packed + row * (job.K / 2);
  // Strips that are not read in order must have arrived whole.
  const bool is_in_order = whole == job.chunks && whole <= span_chunks(Chunk, Tokens, kLanes);
  const int64_t ahead =
      greatest<int64_t>(2 * Isa::kPrefetchBytes, is_in_order ? 0 : Strips * rows * job.K);
  Stream<Isa, Chunk> stream{weight, row * job.K + ahead};

  Float classes[Strips][kClasses][Tokens];  // a row in each lane
  for (int s = 0; s < Strips; s++) {
    const float* scales = chunk_scales<Isa, Chunk>(weight, (row + s * rows) * job.chunks,
                                                   rows * job.chunks, scratch.scales);
    if (whole) sum_along(job, bytes, scales, rows, whole, stream, classes[0]);
    transpose_scales<Isa>(scales, rows, whole, job.chunks, scratch.columns + s * kLanes);
  }
  for (int64_t chunk = whole; chunk < job.chunks; chunk++) {
    NF4FUSE_UNROLL for (int s = 0; s < Strips; s++) stream.step();
    add_across<Isa, Chunk>(job, bytes, scratch.columns + chunk * kItemRows, rows, chunk, classes);
  }
  for (int s = 0; s < Strips; s++) {
    Float totals[Tokens] = {};
    for (int c = 0; c < least<int64_t>(job.chunks, kClasses); c++) {
      NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) totals[t] = totals[t] + classes[s][c][t];
    }
    NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
      Isa::store(out + t * scratch.tile_stride + s * kLanes, totals[t]);
    }
  }
}

template <class Isa, int Chunk, int Tokens = kRowTokens>
void product_row(const Job& job, const Item& item, const Scratch& scratch) {
  if constexpr (Tokens > 1) {
    if (item.tokens < Tokens) return product_row<Isa, Chunk, Tokens - 1>(job, item, scratch);
  }
  constexpr int kLanes = Isa::kLanes, kStrips = Tokens >= kSharingTokens ? Isa::kRowStrips : 1;
  const Weight& weight = item.segment->weight;
  int64_t first = 0;
  for (; kStrips > 1 && first + kStrips * kLanes <= item.rows; first += kStrips * kLanes) {
    multiply_rows<Isa, Chunk, kStrips, Tokens>(job, weight, item.first_row + first, kLanes, scratch,
                                               scratch.tile + first);
  }
  for (; first < item.rows; first += kLanes) {
    const int rows = least<int64_t>(kLanes, item.rows - first);
    multiply_rows<Isa, Chunk, 1, Tokens>(job, weight, item.first_row + first, rows, scratch,
                                         scratch.tile + first);
  }
}

}  // namespace
}  // namespace nf4fuse
