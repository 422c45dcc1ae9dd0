// What projection.cpp, which plans and threads the work, shares with the kernels that do it.
#pragma once

#include <cstdint>

#include "projection.h"

namespace nf4fuse {

// K is cut into chunks of 64 (or 32) columns, each with one scale and one exact integer sum.
// In every kernel, chunk c joins partial sum c % kClasses, and the partial sums are added in
// ascending order. That one order is why a row's bits depend on nothing but the row.
constexpr int kClasses = 16;
constexpr int kPanelChunks = 4;    // the chunks that the tiled kernel decodes at a time
constexpr int kRowTokens = 8;      // the most tokens that the row kernel takes
constexpr int kSharingTokens = 3;  // from which its strips may share their loads
constexpr int kItemRows = 64;      // no strip of the tiled kernel is wider
constexpr int kTermTokens = 12;    // whose LoRA terms are computed together

// The columns of a chunk. Static, as each instruction set must have its own copy.
static constexpr int chunk_of(const Weight& weight) {
  return weight.columns % 64 == 0 && weight.block_shift >= 6 ? 64 : 32;
}

enum class Method {
  kRow,       // stages/product_row.h
  kTiled,     // stages/product_tiled.h
  kWinograd,  // the same, with half the multiplies
  kRagged,    // stages/product_ragged.h: K is no multiple of 32
  kDense,     // stages/product_dense.h
};

struct Job {
  const Projection* projection;
  Method method;
  bool in_floats;  // whether the method takes its input as floats
  int64_t tokens;  // B * T
  int64_t K;
  int chunk;              // columns a chunk
  int64_t chunks;         // K / chunk
  int64_t padded_chunks;  // a multiple of kClasses

  // The converted input, laid out for the method (stages/prologue.h).
  int32_t* pairs;    // two int16 values each
  float* steps;      // per chunk: what one unit of its integer sum is worth
  int32_t* crosses;  // per chunk: Winograd's correction
  float* gains;      // per token: the power of two that was divided out of it
  float* floats;     // or, in floats: [tokens, K]

  float* lows;                           // [tokens, all ranks]: x @ down.T * scale, of every LoRA
  int64_t first_rank[kMaxSegments + 1];  // where each segment's begin, and where the last's end
};

// Some of a token's values in Job::lows.
struct Ranks {
  int64_t first, end;
};

// Sets first_rank.
void count_ranks(Job& job);

// One thread's unit of work: some tokens by some rows of one head. A head that rotates or
// has a norm is whole.
struct Item {
  const Segment* segment;
  int64_t head, first_dim;
  int64_t first_row, rows;
  int64_t first_token, tokens;
};

// One thread's buffers, each aligned to 64 bytes.
struct Scratch {
  float* tile;  // [item.tokens, tile_stride]: the product, on its way to the epilogue
  int64_t tile_stride;
  float* partials;  // [item.tokens, kItemRows]
  float* scales;    // [kClasses, chunks]: some rows' scales, where they need decoding
  float* columns;   // [chunks, kItemRows]: a strip's scales, transposed
  float* ups;       // [ranks, tile_stride]: the item's rows of its LoRAs, transposed
  float* terms;     // [kTermTokens, tile_stride]: what those LoRAs add
  float* row;       // [max(2 * K, rounded up to vectors, 4 * tile_stride)]
};

}  // namespace nf4fuse
