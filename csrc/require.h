// Checks that single calls and programs share. Python gets them as ValueError and MemoryError.
#pragma once

#include <algorithm>
#include <new>
#include <stdexcept>
#include <string>

#include "projection.h"

namespace nf4fuse {

inline void require(bool condition, const char* name, const char* what) {
  if (!condition) throw std::invalid_argument(std::string(name) + " " + what);
}

inline bool has_shape(const Tensor& t, std::initializer_list<int64_t> shape) {
  return std::equal(shape.begin(), shape.end(), t.shape);
}

// An expanded tensor needs no memory for its size, but what is computed from it does.
inline void check_size(int64_t B, int64_t T, int64_t width) {
  if (1.0 * B * T * width > 0x1p56) throw std::bad_alloc();
}

// The tables are [B or 1, T, pairs].
inline void set_rotary(Projection& p, const Tensor& cos, const Tensor& sin) {
  p.cos = cos;
  p.sin = sin;
  for (Tensor* table : {&p.cos, &p.sin}) {
    const int64_t* shape = table->shape;
    require((shape[0] == 1 || shape[0] == p.x.shape[0]) && shape[1] == p.x.shape[1] &&
                shape[2] == cos.shape[2],
            "cos or sin", "does not match x");
    if (shape[0] == 1) table->stride[0] = 0;
  }
}

inline void check_rotary(const Projection& p, const Segment& segment) {
  const bool fits = p.cos.data && p.cos.shape[2] <= segment.out.shape[3] / 2;
  require(!segment.rotates || fits || !p.x.shape[0] || !p.x.shape[1], "cos", "does not fit a head");
}

}  // namespace nf4fuse
