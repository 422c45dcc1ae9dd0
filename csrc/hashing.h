// The integer hash of backends/hashing.py.
#pragma once

#include <cstdint>

namespace nf4fuse {

constexpr uint32_t kHashStride = 0x9e3779b9u;

// Static, as each instruction set must have its own copy.
static constexpr uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

}  // namespace nf4fuse
