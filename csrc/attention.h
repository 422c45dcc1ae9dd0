// out = softmax(cap(scale * q @ k.T) + alibi + bias + mask) @ v, with no score matrix in memory.
//
// Pointers and sizes, already checked by the caller.
#pragma once

#include <vector>

#include "arena.h"
#include "machine.h"

namespace nf4fuse {

constexpr int kPageTokens = 128;

struct Attention {
  Tensor q, out;        // [B, heads, T, D]
  Tensor k, v;          // [B, kv_heads, S, D]
  int64_t length;       // the queries are the last T of this many keys; later ones are never read
  Tensor mask, bias;    // [B, heads, T, S], or 1 with a stride of 0
  const float* slopes;  // [heads], or null
  Tensor sinks;         // [heads], or absent: the score of one more key, whose value is zeros
  bool causal;
  int64_t window;  // 0 for none
  float softcap;   // 0 for none
  float scale;
  bool masked_rows_attend_uniformly;  // a query that sees no key gives the mean of the values, and
                                      // not zeros
  // Or null. With these B is 1 and there is no mask; k and v are [pages, kv_heads, kPageTokens, D],
  // and key i lies in page pages[i / kPageTokens].
  const int32_t* pages;
};

// The problems, such as the sequences of a flat batch, share the threads and a head size.
void attend(const Vector<Attention>& problems, const Machine& machine);

struct AttentionBackward {
  Attention forward;      // with no pages. Its `out` holds the gradient of the result.
  Tensor q_grad;          // of q's shape
  Tensor k_grad, v_grad;  // [B, heads, length, D]: each query head's own share
};

void attend_backward(const std::vector<AttentionBackward>& problems, const Machine& machine);

}  // namespace nf4fuse
