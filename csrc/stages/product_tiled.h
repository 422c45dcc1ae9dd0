// The product for many tokens, which arithmetic bounds. A lane holds a weight row.
//
// A strip of rows is decoded once, a panel of four chunks at a time, into L1. A register tile
// then runs over all tokens. Chunks are visited class by class, which gives the row kernel's bits.
//
// Winograd's inner product halves the multiplies:
//   w0 x0 + w1 x1 = (w0 + x1)(w1 + x0) - w0 w1 - x0 x1
// The last two terms belong to a row and to a token alone, so they are computed once. In integers
// the identity is exact, wrap-around included. It wins where additions have pipes of their own.
#pragma once

#include "stages/prologue.h"

// Macros, since GCC's pragma takes no template argument.
#ifndef NF4FUSE_UNROLL_TILE
#define NF4FUSE_UNROLL_TILE _Pragma("GCC unroll 2")
#endif
#ifndef NF4FUSE_UNROLL_WINOGRAD
#define NF4FUSE_UNROLL_WINOGRAD NF4FUSE_UNROLL_TILE
#endif

namespace nf4fuse {
namespace {

constexpr int kStripVectors = 4;

// One chunk of a strip, decoded.
template <class Isa, int Chunk, int Vectors>
struct DecodedChunk {
  typename Isa::Int pairs[Chunk / 2][Vectors];
  typename Isa::Int cross[Vectors];  // minus the sum of w0 w1
  const float* scales;               // one a row
  bool opens_class, closes_class;
};

// Fetches the next strip a few lines at a time, so that memory works while the tiles do.
struct Prefetcher {
  const Weight& weight;
  int64_t position, end;  // flat, in weights
  int lines;

  NF4FUSE_INLINE void step() {
    const int64_t stop = least(end, position + 128 * lines);
    for (; position < stop; position += 128) {
      prefetch(weight.packed, position / 2);
      if (position % 512 < 128) prefetch_scale(weight, position);
    }
  }
};

template <class Isa, int Chunk, bool Winograd, int Vectors>
NF4FUSE_INLINE void decode_vector(const uint8_t* bytes, int64_t stride, int lanes, int v,
                                  DecodedChunk<Isa, Chunk, Vectors>& out) {
  using Int = typename Isa::Int;
  Int cross[2] = {};
  NF4FUSE_UNROLL for (int half = 0; half < Chunk / 32; half++) {
    Int codes[4];
    NF4FUSE_UNROLL for (int j = 0; j < 4; j++) codes[j] =
        Isa::load_rows(bytes + 16 * half, stride, j, lanes);
    Isa::transpose_codes(codes);
    NF4FUSE_UNROLL for (int word = 0; word < 4; word++) {
      Int w[4];
      Isa::decode(codes[word], w);
      NF4FUSE_UNROLL for (int p = 0; p < 4; p++) out.pairs[16 * half + 4 * word + p][v] = w[p];
      if constexpr (Winograd) {
        Isa::dot(cross[0], w[0], w[1]);
        Isa::dot(cross[1], w[2], w[3]);
      }
    }
  }
  if constexpr (Winograd) out.cross[v] = Isa::negate(Isa::add(cross[0], cross[1]));
}

// The exact sums of one chunk, for Tokens tokens by Vectors vectors of rows.
template <class Isa, int Chunk, bool Winograd, int Vectors, int Tokens>
NF4FUSE_INLINE void sum_chunk(const DecodedChunk<Isa, Chunk, Vectors>& w, const int32_t* x,
                              const int32_t* crosses, typename Isa::Int (&sums)[Tokens][Vectors]) {
  using Int = typename Isa::Int;
  constexpr int kTokenStride = kPanelChunks * Chunk / 2;
  NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
    NF4FUSE_UNROLL for (int v = 0; v < Vectors; v++) {
      sums[t][v] = Int{};
      if constexpr (Winograd) {
        sums[t][v] = Isa::add(w.cross[v], Isa::broadcast(crosses[t * kPanelChunks]));
      }
    }
  }
  if constexpr (Winograd) {
    NF4FUSE_UNROLL_WINOGRAD for (int p = 0; p < Chunk / 2; p += 2) {
      Int x0[Tokens], x1[Tokens];
      NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
        x0[t] = Isa::broadcast(x[t * kTokenStride + p]);
        x1[t] = Isa::broadcast(x[t * kTokenStride + p + 1]);
      }
      NF4FUSE_UNROLL for (int v = 0; v < Vectors; v++) {
        const Int w0 = Isa::keep(w.pairs[p][v]), w1 = Isa::keep(w.pairs[p + 1][v]);
        NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
          Isa::dot(sums[t][v], Isa::add_pairs(w0, x1[t]), Isa::add_pairs(w1, x0[t]));
        }
      }
    }
  } else {
    NF4FUSE_UNROLL_TILE for (int p = 0; p < Chunk / 2; p += 2) {
      NF4FUSE_UNROLL for (int q = p; q < p + 2; q++) {
        NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
          const Int input = Isa::broadcast(x[t * kTokenStride + q]);
          NF4FUSE_UNROLL for (int v = 0; v < Vectors; v++)
              Isa::dot(sums[t][v], input, w.pairs[q][v]);
        }
      }
    }
  }
}

// Where one register tile reads and writes.
struct TileAt {
  int64_t slot;     // of its first token's first chunk in the converted input
  float* partials;  // [tokens, kItemRows]: the open class
  float* totals;    // [tokens, totals_stride]: the closed classes
  int64_t totals_stride;
};

template <class Isa, int Chunk, bool Winograd, int Vectors, int Tokens = Isa::kTileTokens,
          class Fetcher>
void multiply_tile(const Job& job, const DecodedChunk<Isa, Chunk, Vectors>* panel, int chunks,
                   int64_t tokens, TileAt at, Fetcher& prefetcher) {
  if constexpr (Tokens > 1) {
    if (tokens < Tokens) {
      return multiply_tile<Isa, Chunk, Winograd, Vectors, Tokens - 1>(job, panel, chunks, tokens,
                                                                      at, prefetcher);
    }
  }
  using Float = typename Isa::Float;
  constexpr int kLanes = Isa::kLanes;
  for (int c = 0; c < chunks; c++) {
    prefetcher.step();
    const auto& w = panel[c];
    const int64_t slot = at.slot + c;
    typename Isa::Int sums[Tokens][Vectors];
    sum_chunk<Isa, Chunk, Winograd>(w, job.pairs + slot * (Chunk / 2), job.crosses + slot, sums);

    const bool opens = w.opens_class, closes = w.closes_class;
    const float* steps = job.steps + slot;
    NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
      const Float step = Isa::broadcast(steps[t * kPanelChunks]);
      NF4FUSE_UNROLL for (int v = 0; v < Vectors; v++) {
        float* partial = at.partials + t * kItemRows + v * kLanes;
        float* total = at.totals + t * at.totals_stride + v * kLanes;
        const Float scaled = Isa::to_float(sums[t][v]) * Isa::load(w.scales + v * kLanes);
        const Float sum = Isa::fma(scaled, step, opens ? Float{} : Isa::load(partial));
        closes ? Isa::store(total, Isa::load(total) + sum) : Isa::store(partial, sum);
      }
    }
  }
}

// `rows` rows of the item, from its row `first`: at most Vectors vectors of them.
template <class Isa, int Chunk, bool Winograd, int Vectors = kStripVectors>
void multiply_strip(const Job& job, const Item& item, int64_t first, int rows,
                    const Scratch& scratch) {
  constexpr int kLanes = Isa::kLanes, kTokens = Isa::kTileTokens;
  if constexpr (Vectors > 1) {
    if (rows <= (Vectors - 1) * kLanes) {
      return multiply_strip<Isa, Chunk, Winograd, Vectors - 1>(job, item, first, rows, scratch);
    }
  }
  const Weight& weight = item.segment->weight;
  const int64_t row = item.first_row + first, stride = job.K / 2, chunks = job.chunks;
  for (int r = 0; r < rows; r += kLanes) {
    const int count = least(kLanes, rows - r);
    const float* scales =
        chunk_scales<Isa, Chunk>(weight, (row + r) * chunks, count * chunks, scratch.scales);
    transpose_scales<Isa>(scales, count, 0, chunks, scratch.columns + r);
  }
  for (int64_t t = 0; t < item.tokens; t++) {
    for (int r = 0; r < Vectors * kLanes; r++)
      scratch.tile[t * scratch.tile_stride + first + r] = 0;
  }
  const int64_t steps_a_chunk = Vectors + (item.tokens + kTokens - 1) / kTokens;
  Prefetcher prefetcher{weight, (row + rows) * job.K, (row + 2 * rows) * job.K,
                        static_cast<int>((rows * Chunk - 1) / (128 * steps_a_chunk) + 1)};

  DecodedChunk<Isa, Chunk, Vectors> panel[kPanelChunks];
  for (int64_t visit = 0, chunk = 0; visit < chunks; visit += kPanelChunks) {
    const int count = least<int64_t>(kPanelChunks, chunks - visit);
    for (int c = 0; c < count; c++, chunk = next_chunk(chunk, chunks)) {
      auto& w = panel[c];
      w.opens_class = chunk < kClasses;
      w.closes_class = chunk + kClasses >= chunks;
      w.scales = scratch.columns + chunk * kItemRows;
      for (int v = 0; v < Vectors; v++) {
        prefetcher.step();
        const uint8_t* bytes = weight.packed + (row + v * kLanes) * stride + chunk * (Chunk / 2);
        if (const int left = rows - v * kLanes; left >= kLanes) {
          decode_vector<Isa, Chunk, Winograd>(bytes, stride, kLanes, v, w);
        } else {
          decode_vector<Isa, Chunk, Winograd>(bytes, stride, left, v, w);
        }
      }
    }
    for (int64_t t = 0; t < item.tokens; t += kTokens) {
      const TileAt at{tiled_slot(job, visit, item.first_token + t),
                      scratch.partials + t * kItemRows,
                      scratch.tile + t * scratch.tile_stride + first, scratch.tile_stride};
      multiply_tile<Isa, Chunk, Winograd>(job, panel, count, item.tokens - t, at, prefetcher);
    }
  }
}

template <class Isa, int Chunk, bool Winograd>
void product_tiled(const Job& job, const Item& item, const Scratch& scratch) {
  constexpr int kRows = kStripVectors * Isa::kLanes;
  static_assert(kItemRows % kRows == 0);
  for (int64_t first = 0; first < item.rows; first += kRows) {
    const int rows = least<int64_t>(kRows, item.rows - first);
    multiply_strip<Isa, Chunk, Winograd>(job, item, first, rows, scratch);
  }
}

}  // namespace
}  // namespace nf4fuse
