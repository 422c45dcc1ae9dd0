// out[t] = cap(norm(x[rows[t]]) * scale * factors[t]) + residual[t]: the steps that no product can
// take in.
//
// Pointers and sizes, already checked by the caller.
#pragma once

#include "projection.h"

namespace nf4fuse {

struct Rowwise {
  Tensor x;             // [B, any, K]
  const int32_t* rows;  // [T], or null for each token's own
  Norm norm;            // over each run of its weight's length
  float scale;
  Tensor factors;              // [B, T, 1]
  float softcap;               // 0 for none
  Tensor residual, out;        // [B, T, K]
  bool takes_sigmoid = false;  // of the factors
};

}  // namespace nf4fuse
