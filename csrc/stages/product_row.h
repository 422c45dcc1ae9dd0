// The product for a few tokens: weights are read as one stream, a strip of kLanes rows at a time,
// and decoded in registers.
//
// A lane holds a piece of 32 weights, so no sum runs across a vector. The pieces of kLanes chunks
// become one vector of chunk sums, which meet their scales as those lie in memory: lane l of the
// float accumulator is the partial sum of class l. A row's last chunks may not fill a vector, so
// for them a lane holds a row.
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

// Each token's exact sums over a piece in each lane. `read` gives a vector of inputs, from x on.
template <class Isa, int Tokens, class Read>
NF4FUSE_INLINE void sum_pieces(typename Isa::Int (&codes)[4], const int32_t* x, const Read& read,
                               typename Isa::Int (&sums)[Tokens]) {
  using Int = typename Isa::Int;
  constexpr int kChains = Tokens <= 2 ? 2 : 1;  // to cover the dot's latency
  Int chains[Tokens][kChains] = {};
  asm("" : "+r"(x));  // or GCC keeps every address that derives from it on the stack
  Isa::transpose_codes(codes);
  NF4FUSE_UNROLL for (int j = 0; j < 4; j++) {
    Int w[4];
    Isa::decode(codes[j], w);
    NF4FUSE_UNROLL for (int p = 0; p < 4; p++) {
      NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
        Isa::dot(chains[t][p % kChains], w[p], read(x + ((4 * j + p) * Tokens + t) * Isa::kLanes));
      }
    }
  }
  NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
    sums[t] = kChains == 1 ? chains[t][0] : Isa::add(chains[t][0], chains[t][kChains - 1]);
  }
}

// Adds kLanes chunks of a row, from chunk `first`, to its partial sums: kClasses for each token,
// and kLanes * kClasses apart.
template <class Isa, int Chunk, int Tokens>
NF4FUSE_INLINE void add_along(const Job& job, const uint8_t* row, const float* scales,
                              int64_t first, float* partials) {
  constexpr int kLanes = Isa::kLanes, kBytes = 4 * kLanes;
  typename Isa::Int codes[4], halves[2][Tokens];
  NF4FUSE_UNROLL for (int half = 0; half < Chunk / 32; half++) {
    const int64_t offset = first * (Chunk / 2) + half * 16 * kLanes;  // in bytes, and in pairs
    NF4FUSE_UNROLL for (int j = 0; j < 4; j++) {
      codes[j] = Isa::load_bytes(row + offset + j * kBytes);
    }
    const auto read = [](const int32_t* x) { return Isa::load(x); };
    sum_pieces<Isa>(codes, job.pairs + offset * Tokens, read, halves[half]);
  }
  const auto scale = Isa::load(scales + first);
  NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
    const auto sums =
        Chunk == 64 ? Isa::add_neighbours(halves[0][t], halves[1][t]) : Isa::in_order(halves[0][t]);
    const auto step = Isa::load(job.steps + t * job.padded_chunks + first);
    float* partial = partials + t * kLanes * kClasses + first % kClasses;
    Isa::store(partial, Isa::fma(Isa::to_float(sums) * scale, step, Isa::load(partial)));
  }
}

// Adds one chunk of `rows` rows to each token's partial sums of its class.
template <class Isa, int Chunk, int Tokens>
NF4FUSE_INLINE void add_across(const Job& job, const uint8_t* bytes, typename Isa::Float scale,
                               int rows, int64_t chunk, typename Isa::Float (&partial)[Tokens]) {
  typename Isa::Int codes[4], halves[2][Tokens] = {};
  NF4FUSE_UNROLL for (int half = 0; half < Chunk / 32; half++) {
    const int64_t piece = chunk * (Chunk / 32) + half;
    NF4FUSE_UNROLL for (int j = 0; j < 4; j++) {
      codes[j] = Isa::load_rows(bytes + 16 * piece, job.K / 2, j, rows);
    }
    const auto read = [](const int32_t* x) { return Isa::broadcast(*x); };
    sum_pieces<Isa>(codes, job.pairs + row_slot<Isa>(piece, Tokens), read, halves[half]);
  }
  NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
    const auto step = Isa::broadcast(job.steps[t * job.padded_chunks + chunk]);
    const auto sums = Isa::to_float(Isa::add(halves[0][t], halves[1][t]));
    partial[t] = Isa::fma(sums * scale, step, partial[t]);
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

// The totals of a strip, for each token. Inlined, its forms would spoil each other's registers.
template <class Isa, int Chunk, int Tokens>
__attribute__((noinline)) void multiply_rows(const Job& shared_job, const Weight& shared_weight,
                                             int64_t row, int rows, const Scratch& scratch,
                                             float* out) {
  using Float = typename Isa::Float;
  constexpr int kLanes = Isa::kLanes;
  // Copies, which the compiler knows that no store changes.
  const Job job = shared_job;
  const Weight weight = shared_weight;
  const int64_t whole = job.chunks / kLanes * kLanes;
  const uint8_t* bytes = weight.packed + row * (job.K / 2);
  const float* scales =
      chunk_scales<Isa, Chunk>(weight, row * job.chunks, rows * job.chunks, scratch.scales);
  // A strip that is not read in order must have arrived whole.
  const bool is_in_order = whole == job.chunks && whole <= span_chunks(Chunk, Tokens, kLanes);
  const int64_t ahead = greatest<int64_t>(2 * Isa::kPrefetchBytes, is_in_order ? 0 : rows * job.K);
  Stream<Isa, Chunk> stream{weight, row * job.K + ahead};

  Float classes[kClasses][Tokens];  // a row in each lane
  if (whole) sum_along(job, bytes, scales, rows, whole, stream, classes);
  transpose_scales<Isa>(scales, rows, whole, job.chunks, scratch.columns);
  for (int64_t chunk = whole; chunk < job.chunks; chunk++) {
    stream.step();
    if (chunk < kClasses) {
      NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) classes[chunk][t] = Float{};
    }
    const Float scale = Isa::load(scratch.columns + chunk * kItemRows);
    add_across<Isa, Chunk>(job, bytes, scale, rows, chunk, classes[chunk % kClasses]);
  }
  for (int t = 0; t < Tokens; t++) {
    Float total = {};
    for (int c = 0; c < least<int64_t>(job.chunks, kClasses); c++) total = total + classes[c][t];
    Isa::store(out + t * scratch.tile_stride, total);
  }
}

template <class Isa, int Chunk, int Tokens = kRowTokens>
void product_row(const Job& job, const Item& item, const Scratch& scratch) {
  if constexpr (Tokens > 1) {
    if (item.tokens < Tokens) return product_row<Isa, Chunk, Tokens - 1>(job, item, scratch);
  }
  for (int64_t first = 0; first < item.rows; first += Isa::kLanes) {
    const int rows = least<int64_t>(Isa::kLanes, item.rows - first);
    multiply_rows<Isa, Chunk, Tokens>(job, item.segment->weight, item.first_row + first, rows,
                                      scratch, scratch.tile + first);
  }
}

}  // namespace
}  // namespace nf4fuse
