// Products with a stack of experts' weights, and a whole mixture of experts.
//
// A pair is a token and one of its experts: pair p belongs to token p / (pairs / tokens). A stack
// is an [experts * N, K] weight, so an expert is a range of its rows.
//
// Pointers and sizes, already checked by the caller.
#pragma once

#include "projection.h"

namespace nf4fuse {

// out[p] = x[p's token] @ stack[choices[p]].T. The row of a choice that is no expert is left alone.
struct Grouped {
  Tensor x;  // [1, tokens, K]
  Weight stack;
  int64_t experts;
  const int32_t* choices;
  Tensor out;  // [1, pairs, N]
};

// out = residual + the sum over a token's top_k experts of weight * down(up(x) *
// activation(gate(x)))
struct Mixture {
  Tensor x, residual, out;  // [B, T, K]
  Tensor logits;            // [B, T, experts]. Their softmax gives the weights.
  Weight gate_up, down;     // an expert has all its gate's rows, and then those of up
  int64_t experts, top_k;
  bool renormalizes;  // a token's top_k weights add up to 1
  Activation activation;
};

void project_experts(const Grouped& grouped, const Machine& machine);
void mix(const Mixture& mixture, const Machine& machine);

}  // namespace nf4fuse
