// What sampler.cpp, which decides, shares with the kernels that pass over a row of logits.
#pragma once

#include "hashing.h"

namespace nf4fuse {

constexpr int kRunLogits = 64;  // that share a peak. A row is padded with minus infinity.

// A token's score is (logit - top) * inverse_temperature.
struct Scoring {
  float top, inverse_temperature;
  uint32_t key[2];
};

// Sums of exp(score), on either side of a logit.
struct Masses {
  float above, rest;
};

// Static, as each instruction set must have its own copy.
static constexpr uint32_t noise_bits(const Scoring& scoring, uint32_t token) {
  return scramble(scramble(scoring.key[0] + token * kHashStride) ^ scoring.key[1]);
}

}  // namespace nf4fuse
