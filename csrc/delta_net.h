// Gated DeltaNet with its convolution, as backends/delta_net.py defines it.
//
// Pointers and sizes, already checked by the caller.
#pragma once

#include "arena.h"
#include "machine.h"

namespace nf4fuse {

constexpr int kLoggedTokens = 8;
enum : int { kQueries, kKeys, kValues, kStrengths, kSteps, kDeltaInputs };

struct DeltaNet {
  Tensor inputs[kDeltaInputs];  // [1, T, any]
  Tensor out;                   // [1, T, heads * value_dim]. In the backward pass, its gradient.
  Tensor filters;               // [channels of q, k and v, 1, taps]
  Tensor log_rates, step_bias;  // [heads]
  int64_t key_heads, heads, key_dim, value_dim;
  // Both are absent if no state is kept.
  Tensor matrices;  // [pages, heads, key_dim, value_dim], float32. A head's is contiguous.
  Tensor log;       // [pages, taps - 1 + kLoggedTokens, the inputs side by side]
};

// One sequence's run of tokens.
struct Recurrence {
  int64_t first, count;
  int32_t source = -1, target = -1;  // pages, or -1 for zeros and for nowhere
  int32_t replayed = 0, logged = 0;
};

// One thread's buffers, each aligned to 64 bytes. Rows are `stride` floats long, and a buffer has
// one for each token and one more, unless it says otherwise.
struct DeltaScratch {
  int64_t stride;  // either size of a head, rounded up to 64
  float* matrix;   // [stride] rows: a state whose own rows are no whole strips
  float* strip;    // [stride, 64]
  float* taps;     // [taps] rows
  float* raw;      // [taps - 1 + tokens] rows, before the convolution
  float* rows;     // [3] rows: zeros, and two of any use
  float *q, *k, *v;
  float *strengths, *decays, *decay_slopes;  // a float for each token
  // In the backward pass only:
  float *q_slopes, *k_slopes, *v_slopes;  // of SiLU
  float *out_grads, *q_grads, *k_grads;
  float *recalled, *updates, *update_grads, *recall_grads, *terms;
  float *q_factors, *k_factors;  // a float for each token
};

// Throws std::invalid_argument unless the inputs and the output fit the op and each other.
void check_values(const DeltaNet& op);

void recur(const DeltaNet& op, const Vector<Recurrence>& sequences, const Machine& machine);

// `grads` has one for each input, of its shape. The sequences start from zeros.
void recur_backward(const DeltaNet& op, const Vector<Recurrence>& sequences, const Tensor* grads,
                    const Machine& machine);

}  // namespace nf4fuse
