// What screen.cpp, which plans and threads the work, shares with the kernels that do it.
#pragma once

#include "projection.h"

namespace nf4fuse {

constexpr int kScreenRows = 64;     // of one thread's unit of work
constexpr int kScreenColumns = 16;  // a row is padded to a multiple of these
constexpr int64_t kMostScreenColumns = 1 << 16;

// logits = cap(x @ weight.T + bias)
struct Head {
  Weight weight;  // dense, with at most kMostScreenColumns
  Tensor bias;
  float softcap;  // 0 for none
};

// Row i of the head is scales[i] * (its codes + a rest whose norm is at most errors[i]).
struct ScreenCopy {
  int8_t* codes;  // [strips, width / 4, a strip's rows, 4]
  float *scales, *errors, *biases;
  int64_t width;
  float softcap;
};

// x is step * (its pairs + a rest).
struct ScreenToken {
  int32_t* pairs;  // [width / 2], of int16: values 0 and 2 of every four, and then 1 and 3
  float step;
  float norm;      // at least |x|; infinite where nothing can be bounded
  float slack;     // in a row's scales: what the rest of x, and all rounding, can add to a logit
  int64_t offset;  // of its bounds, in their tensor
};

}  // namespace nf4fuse
