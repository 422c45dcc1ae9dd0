// Products with a stack of experts' weights, and a whole mixture of experts.
//
// A pair is a token and one of its experts: pair p belongs to token p / (pairs / tokens). A stack
// is an [experts * N, K] weight, so an expert is a range of its rows.
//
// Pointers and sizes, already checked by the caller.
#pragma once

#include <vector>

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

// A weight of each expert, and what is added to its products.
struct Stack : Weight {
  Tensor bias;  // [rows], contiguous
  // All experts' factors, as PEFT holds them: `down` is [experts * rank, K], and `up` is
  // [N, rank * experts], with contiguous rows.
  std::vector<Lora> loras;
};

// With an activation, up * activation(gate). Without, the ClampedGate of backends/experts.py.
struct Gate {
  Activation activation;
  float alpha, limit;
  bool interleaved;  // an expert's rows are gate, up, gate, up; or else all of the gate's first
};

// out = residual + the sum over a token's top_k experts of weight * down(gate(gate_up(x)))
struct Mixture {
  Tensor x, residual, out;  // [B, T, K]
  Tensor logits;            // [B, T, experts]. Their softmax gives the weights.
  Stack gate_up, down;
  int64_t experts, top_k;
  bool renormalizes;  // a token's top_k weights add up to 1
  Tensor scales;      // [experts], or absent. After that, a weight is multiplied by its expert's.
  Gate gate;
};

void project_experts(const Grouped& grouped, const Machine& machine);
void mix(const Mixture& mixture, const Machine& machine);

}  // namespace nf4fuse
