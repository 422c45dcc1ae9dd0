// Rounds floats to NF4, with the bytes and the scales that bitsandbytes gives on a CPU.
//
// Pointers and sizes, already checked by the caller.
#pragma once

#include "machine.h"

namespace nf4fuse {

constexpr int kLargestBlock = 4096;

struct Quantization {
  Tensor values;    // [count]
  int blocksize;    // a power of two, from 2 to kLargestBlock
  uint8_t* packed;  // [(count + 1) / 2]
  float* absmax;    // one for each block. It is not finite where a value is not.
};

void quantize(const Quantization& job, const Machine& machine);

}  // namespace nf4fuse
