// Some blocks of a Quantization. Each rounding is bitsandbytes' own, since it decides the near
// ties.
#pragma once

#include "quantizer.h"
#include "stages/weights.h"

namespace nf4fuse {
namespace {

// Divides a block by its scale, and gives that. A short one is divided, and a whole one multiplied.
NF4FUSE_INLINE float scale_block(float* values, int64_t count, bool is_short) {
  const auto absmax = bit_cast<float>(largest_magnitude(values, count));
  const float divisor = greatest(absmax, 1e-38f), inverse = 1 / divisor;
  for (int64_t i = 0; i < count; i++)
    values[i] = is_short ? values[i] / divisor : values[i] * inverse;
  return is_short ? divisor : absmax;
}

// A value that lies halfway between two codes gets the lower.
NF4FUSE_INLINE int32_t nearest_code(float value) {
  int32_t code = 0;
  NF4FUSE_UNROLL for (int i = 0; i < 15; i++) code += value > (kCodes[i] + kCodes[i + 1]) / 2;
  return code;
}

void quantize_blocks(const Quantization& job, int64_t first_block, int64_t end_block) {
  const int64_t size = job.blocksize, stride = job.values.stride[0];
  const int64_t end = least(end_block * size, job.values.shape[0]);
  alignas(64) float values[kLargestBlock + 1];
  alignas(64) int32_t codes[kLargestBlock];
  for (int64_t first = first_block * size; first < end; first += kLargestBlock) {
    const int64_t count = least<int64_t>(kLargestBlock, end - first), bytes = (count + 1) / 2;
    read(job.values, first * stride, stride, count, values);
    float* absmax = job.absmax + first / size;
    for (int64_t at = 0; at < count; at += size) {
      *absmax++ = at + size <= count ? scale_block(values + at, size, false)
                                     : scale_block(values + at, count - at, true);
    }
    values[count] = 0;
    for (int64_t i = 0; i < 2 * bytes; i++) codes[i] = nearest_code(values[i]);
    uint8_t* __restrict packed = job.packed + first / 2;
    for (int64_t i = 0; i < bytes; i++) packed[i] = codes[2 * i] << 4 | codes[2 * i + 1];
  }
}

}  // namespace
}  // namespace nf4fuse
