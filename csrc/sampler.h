// Draws tokens from logits, as backends/sampler.py defines it, without sorting them.
//
// The token is the one whose score plus its noise is the largest. That noise is bounded, and
// cheaply so, and only tokens whose bound could win get their own. Top-p needs no threshold: if the
// winner lies outside the nucleus, so does all below it, and the tokens above it draw again with
// the same noise. Given upper bounds in place of logits (screen.h), it computes the few logits that
// matter.
#pragma once

#include "machine.h"

namespace nf4fuse {

constexpr int kEditLists = 3;

// The places are in the words that all draws share.
struct Draw {
  int32_t slot;               // its row of the logits
  uint32_t key[2];            // of the noise
  int32_t top_k;              // 0 for none
  float inverse_temperature;  // 0 is greedy
  float top_p, tail_p;        // the second is 1 - top_p, rounded on its own
  float log_min_p;
  int32_t edits[kEditLists + 1];  // where each list begins, and where the last ends
  int32_t mask;                   // a bit for each token that is allowed; or -1
};

struct Edit {
  int32_t token;
  float factor, offset;
};

struct Draws {
  const int32_t* words;  // their count, each Draw, and then edits and masks
  int64_t count() const { return words[0]; }
  const Draw& operator[](int64_t i) const { return reinterpret_cast<const Draw*>(words + 1)[i]; }
};

// In place of a token.
enum : int64_t { kNotFinite = -1, kNoneAllowed = -2, kUndecided = -3 };

// Throws std::invalid_argument unless `size` words hold draws from logits of that shape.
void check_draws(const Draws& draws, int64_t size, int64_t slots, int64_t vocabulary);

// The logits that some bounds stand for.
struct Exact {
  const Head& head;
  Tensor x;  // [1, slots, K]
};

// `logits` is [1, slots, vocabulary]. With `exact` they are upper bounds, and a draw is kUndecided
// if it needs so many logits that the whole head would be faster.
void sample(const Tensor& logits, const Exact* exact, const Draws& draws, int64_t* tokens,
            const Machine& machine);

}  // namespace nf4fuse
