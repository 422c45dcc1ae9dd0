// out = rotary(x @ decode(W).T + bias), over one to three weight segments, in one launch.
//
// This is the interface of the CPU back end: pointers and sizes, already checked by the caller.
#pragma once

#include <cstdint>

namespace nf4fuse {

struct Kernels;

enum class DType { kFloat32, kBFloat16, kFloat16 };

// A strided view. Strides count elements; data is null where an optional tensor is absent.
struct Tensor {
  void* data;
  DType dtype;
  int64_t shape[4];
  int64_t stride[4];
};

// [rows, columns] codes in bitsandbytes' layout: flat, high nibble first, a scale per block.
struct Weight {
  const uint8_t* packed;
  int64_t rows, columns;
  int block_shift;      // log2 of the block size, at least 5
  const float* absmax;  // per block; if the scales are nested, per 256 blocks
  // Nested only: scale i = scale_table[scale_codes[i]] * absmax[i / 256] + scale_offset.
  const uint8_t* scale_codes;
  const float* scale_table;
  float scale_offset;
};

// Some heads of a weight. Head h starts at row first_row + h / run * run_stride + h % run * D.
struct Segment {
  Weight weight;
  Tensor bias;  // [weight.rows]
  Tensor out;   // [B, heads, T, D]
  int64_t first_row, run, run_stride;
  bool rotates;
};

constexpr int kMaxSegments = 3;

struct Projection {
  Tensor x;  // [B, T, K]
  Segment segments[kMaxSegments];
  int num_segments;
  Tensor cos, sin;  // [B, T, pairs]
  bool interleaved;
};

// How to run. No field changes a bit of the result.
struct Machine {
  const Kernels* kernels;
  int threads;
  bool winograd;  // trade half of the multiplies for additions (stages/product_tiled.h)
};

void project(const Projection& projection, const Machine& machine);

// out is [weight.rows, weight.columns].
void dequantize(const Weight& weight, const Tensor& out, const Machine& machine);

}  // namespace nf4fuse
