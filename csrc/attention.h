// out = softmax(cap(scale * q @ k.T) + alibi + bias + mask) @ v, with no score matrix in memory.
//
// Pointers and sizes, already checked by the caller.
#pragma once

#include "machine.h"

namespace nf4fuse {

struct Attention {
  Tensor q, out;        // [B, heads, T, D]
  Tensor k, v;          // [B, kv_heads, S, D]
  int64_t length;       // the queries are the last T of this many keys; later ones are never read
  Tensor mask, bias;    // [B, heads, T, S], or 1 with a stride of 0
  const float* slopes;  // [heads], or null
  bool causal;
  int64_t window;  // 0 for none
  float softcap;   // 0 for none
  float scale;
  bool averages;  // a query that sees no key gives the mean of the values, and not zeros
};

void attend(const Attention& attention, const Machine& machine);

}  // namespace nf4fuse
