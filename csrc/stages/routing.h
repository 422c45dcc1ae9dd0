// One token of a Mixture: which experts it goes to, and the sum of what they give.
#pragma once

#include "experts.h"
#include "stages/softmax.h"

namespace nf4fuse {
namespace {

// Its top_k experts, the likeliest first, and their weights. Of equal logits the first wins. A
// logit that is NaN gives weights that are. `logits` has room for twice the experts, in vectors.
template <class Isa>
void route(const Mixture& m, int64_t token, float* logits, int32_t* choices, float* weights) {
  const int64_t b = token / m.x.shape[1], t = token % m.x.shape[1], E = m.experts;
  const int64_t padded = (E + kClasses - 1) / kClasses * kClasses;
  float* shares = logits + padded;
  read(m.logits, offset_of(m.logits, b, t, 0), m.logits.stride[2], E, logits);
  float largest = kHidden;
  for (int64_t e = 0; e < E; e++) largest = greatest(largest, logits[e]);
  for (int64_t e = 0; e < padded; e++) shares[e] = e < E ? logits[e] - largest : 0;
  for (int64_t e = 0; e < E; e += Isa::kLanes) {
    Isa::store(shares + e, exponential<Isa>(Isa::load(shares + e)));
  }
  float all = 0, chosen = 0;
  for (int64_t e = 0; e < E; e++) {
    all += shares[e];
    logits[e] = logits[e] > kLowestFloat ? logits[e] : kLowestFloat;  // above those that are taken
  }
  for (int64_t j = 0; j < m.top_k; j++) {
    int32_t best = 0;
    for (int32_t e = 1; e < E; e++) best = logits[e] > logits[best] ? e : best;
    logits[best] = kHidden;
    choices[j] = best;
    chosen += weights[j] = shares[best];
  }
  const float total = m.renormalizes && all == all ? chosen : all;
  for (int64_t j = 0; j < m.top_k; j++) weights[j] /= total;
  for (int64_t j = 0; j < m.top_k && m.scales.data; j++) {
    float scale;
    read(m.scales, choices[j] * m.scales.stride[0], 1, 1, &scale);
    weights[j] *= scale;
  }
}

// `results` is [1, pairs, K]. They are added in the order of the choices.
void combine(const Mixture& m, int64_t token, const Tensor& results, const float* weights,
             float* __restrict sum, float* __restrict buffer) {
  const int64_t b = token / m.x.shape[1], t = token % m.x.shape[1], K = m.x.shape[2];
  for (int64_t k = 0; k < K; k++) sum[k] = 0;
  for (int64_t pair = token * m.top_k; pair < (token + 1) * m.top_k; pair++) {
    read(results, pair * K, 1, K, buffer);
    for (int64_t k = 0; k < K; k++) sum[k] += weights[pair] * buffer[k];
  }
  if (m.residual.data) {
    round_to(m.out.dtype, K, sum);
    read(m.residual, offset_of(m.residual, b, t, 0), m.residual.stride[2], K, buffer);
    for (int64_t k = 0; k < K; k++) sum[k] += buffer[k];
  }
  write(m.out, offset_of(m.out, b, t, 0), m.out.stride[2], K, sum);
}

}  // namespace
}  // namespace nf4fuse
