// out = rotary(norm(clip(x @ decode(W).T + bias + lora(x) + addend))), over one to six weight
// segments, in one launch. x may first pass a norm or an activation, or meet a gate.
//
// Pointers and sizes, already checked by the caller.
#pragma once

#include "machine.h"

namespace nf4fuse {

// [rows, columns] codes in bitsandbytes' layout: flat, high nibble first, a scale per block.
struct Weight {
  const uint8_t* packed;
  int64_t rows, columns;
  int block_shift;      // log2 of the block size, at least 5
  const float* absmax;  // per block; if the scales are nested, per 256 blocks
  // Nested only: scale i = scale_table[scale_codes[i]] * absmax[i / 256] + scale_offset.
  const uint8_t* scale_codes;
  const float* scale_table;
  const float* scale_offset;
  Tensor dense;  // or, in place of all codes and scales, floats with contiguous rows
};

// Over a head, or a whole token: y / sqrt(mean(y^2) + eps) * (offset + weight) + bias.
struct Norm {
  Tensor weight, bias;  // [D]; a segment's may be [heads * D], and is then over all its heads
  float eps, offset;
  bool centers;      // the mean is subtracted first
  bool rounds_once;  // or else a token's is rounded before a plain weight too, as Llama's is
};

// It adds drop(x) @ down.T @ up.T * scale. backends/dropout.py defines the mask.
struct Lora {
  Tensor down, up;           // [rank, K] with contiguous rows, and [weight.rows, rank]
  float scale;               // with dropout's own factor
  uint32_t threshold, seed;  // a threshold of 0 drops nothing
};

// Some heads of a weight. Head h starts at row first_row + h / run * run_stride + h % run * D.
struct Segment {
  Weight weight;
  Tensor bias;    // [weight.rows]
  Tensor addend;  // [B, T, weight.rows]
  Tensor out;     // [B, heads, T, D]
  int64_t first_row, run, run_stride;
  float clip;  // 0 for none
  Tensor raw;  // [B, T, heads * D], or absent. It gets the values after the clip.
  Norm norm;
  bool rotates;
  const Lora* loras;
  int num_loras;
  // [B * T], or null. With these, `out` is pages: token i goes to place slots[i] of all their
  // tokens, or nowhere if that is negative.
  const int32_t* slots;
};

constexpr int kMaxSegments = 6;

enum class Activation { kNone, kSilu, kGelu, kGeluTanh, kSigmoid };

struct Projection {
  Tensor x;             // [B, T, K]
  const int32_t* rows;  // [T], or null: where in x each token lies
  Norm norm;            // of x
  Activation activation;
  Tensor gate;      // [B, T, K]. With it x becomes x * activation(gate), and without activation(x).
  Tensor cos, sin;  // [B, T, pairs]
  bool interleaved;
  int num_segments;
  Segment segments[kMaxSegments];  // last, so that a copy may end with those that there are
};

constexpr int64_t kParallelProducts = 1 << 16;  // for fewer, waking the other threads takes longer

void project(const Projection& projection, const Machine& machine);

// out is [weight.rows, weight.columns].
void dequantize(const Weight& weight, const Tensor& out, const Machine& machine);

}  // namespace nf4fuse
