// The gradients of a projection, a mixture, a norm and rotary, as backends/backward.py defines
// them.
//
// Pointers and sizes, already checked by the caller.
#pragma once

#include <vector>

#include "experts.h"
#include "projection.h"

namespace nf4fuse {

struct LoraGradients {
  Tensor down, up;  // of the shapes of the LoRA's own; `up` for the segment's rows alone
};

struct ProjectionBackward {
  // A segment is N rows of an NF4 weight with its LoRAs, and 32 divides K. Its `out`, [B, 1, T, N],
  // holds the gradient of its product. x is read only for a prologue or a LoRA.
  Projection forward;
  Tensor x_grad, gate_grad;          // [B, T, K]. Without the first, only LoRAs get gradients.
  std::vector<LoraGradients> loras;  // of all segments, in their order
};

void project_backward(const ProjectionBackward& backward, const Machine& machine);

struct MixtureBackward {
  // It has x, [1, tokens, K], and no other value. Its stacks are NF4, and 32 divides their columns.
  Mixture forward;
  const int32_t* choices;  // [pairs], like the next two
  const float* weights;
  float* weights_grad;
  Tensor grad, x_grad;               // of x's shape
  std::vector<LoraGradients> loras;  // of gate_up's, and then down's. They are contiguous.
};

void mix_backward(const MixtureBackward& backward, const Machine& machine);

// `forward` has only x and its norm. The gradients are of x's shape.
void norm_backward(const Projection& forward, const Tensor& grad, const Tensor& x_grad,
                   const Machine& machine);

// `forward` has only the rotary tables. Both tensors are [B, heads, T, D].
void rotary_backward(const Projection& forward, const Tensor& grad, const Tensor& out,
                     const Machine& machine);

}  // namespace nf4fuse
