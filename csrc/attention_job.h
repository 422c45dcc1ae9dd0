// What attention.cpp, which plans and threads the work, shares with the kernels that do it.
#pragma once

#include "attention.h"

namespace nf4fuse {

// Keys are cut into tiles, counted from the first that a sequence's mask shows. Each tile has a
// softmax of its own, and a query's tiles are merged in ascending order. So its bits depend
// neither on padding, nor on which thread took which tile, nor on the other queries.
constexpr int kTileKeys = kPageTokens;  // so that paging changes no bit
constexpr int kBlockRows = 192;

// The keys from a query's first visible one to its last.
struct Span {
  int64_t first, end;
  bool solid;  // the mask changes no score between them
};

// Some tiles' part of one query's softmax is a "partial": `width` weighted sums of values, their
// largest score and the sum of their weights, padded to a cache line.
constexpr int kPartialExtra = 16;

struct AttentionJob {
  const Attention* attention;
  int64_t group;  // query heads a kv head
  int64_t width;  // D, rounded up to 16
  // With a mask only:
  const Span* spans;       // [mask.shape[0], mask.shape[1], mask.shape[2]]
  const int64_t* anchors;  // [mask.shape[0]]: where tile 0 starts
  // Where threads share a query's keys: [B, kv_heads, tiles, T * group] partials. Otherwise null.
  float* partials;
  int64_t tiles;
};

// One thread's unit of work. A kv head's queries are its rows, numbered token * group + head.
struct Block {
  int64_t batch, kv_head;
  int64_t first_row, rows;
  int64_t first_tile, end_tile;
};

// One thread's buffers, each aligned to 64 bytes.
struct BlockScratch {
  float* queries;  // [rows, width]
  float* scores;   // [rows, kTileKeys]
  float* tile;     // [rows] partials, of the current tile
  float* totals;   // [rows] partials, of the tiles so far
  float* strip;    // [max(width, kTileKeys), 64]: keys or values, as a product reads them
  float* staged;   // [16, max(width, kTileKeys)]: floats on their way from a tensor
};

constexpr int kBackwardRows = 48;  // the queries whose scores the backward pass holds at a time

// One thread's buffers in the backward pass, each aligned to 64 bytes. S is the count of keys,
// rounded up to 64.
struct HeadScratch {
  float *key_strips, *value_strips;          // [S, width], transposed strip by strip
  float *keys, *key_grads, *value_grads;     // [S, width]
  float *queries, *out_grads, *query_grads;  // [kBackwardRows, width]
  float *weights, *score_grads;              // [kBackwardRows, score_stride]
  float* slopes;                             // [S]: of the softcap
  float* staged;                             // [max(S, 16 * width)]
  int64_t score_stride;
};

}  // namespace nf4fuse
