// What backward.cpp, which plans and threads the work, shares with the kernels that do it.
#pragma once

#include "job.h"

namespace nf4fuse {

constexpr int kRowChunk = 64;     // a weight's rows that have one exact integer sum
constexpr int kGroupTokens = 12;  // that a thread prepares at a time

// Of a matrix. Static, as each instruction set must have its own copy.
static inline Tensor some_rows(Tensor matrix, int64_t first, int64_t count) {
  matrix.data = static_cast<char*>(matrix.data) + first * matrix.stride[0] * size_of(matrix.dtype);
  matrix.shape[0] = count;
  return matrix;
}

// One LoRA's part of a job.
struct LoraJob {
  const Lora* lora;
  int segment;
  int64_t rank;
  int64_t first_rank;   // its place in a row of `lows` and of `low_grads`
  int64_t rank_stride;  // the rank, rounded up to whole vectors
  const float* down;    // [rank, K]
  const float* up;      // [N, rank_stride]
  float* down_grad;     // [rank, K]
  float* up_grad;       // [rank, N rounded up to chunks]
};

// A slab of the tokens. The weights' rows are one long axis, on which each begins a chunk.
struct BackwardJob {
  // As for a forward product over that axis: K is its length, and `tokens` the slab's. It has the
  // converted gradients, and the LoRAs' `lows`.
  Job product;
  int64_t first_token;
  int64_t first_row[kMaxSegments + 1];  // of each weight, and the end of the last
  const float* row_sizes;               // [rows]: the RMS of a row's scales
  const LoraJob* loras;
  int num_loras;

  // Matrices of `strips` are [width / kItemRows, slab, kItemRows], so that a patch is contiguous.
  int64_t slab;        // the most tokens
  float* inputs;       // strips of x after the prologue. With LoRAs only, like the next two.
  float* grads;        // strips of the gradients, along the long axis
  float* low_grads;    // [tokens, all ranks]: grad @ up * scale
  float* input_grads;  // strips of the gradient of `inputs`, or null if none is wanted
};

// Some of a slab's tokens by at most kItemRows columns.
struct Patch {
  int64_t first_token, tokens;
  int64_t first_column, columns;
};

}  // namespace nf4fuse
