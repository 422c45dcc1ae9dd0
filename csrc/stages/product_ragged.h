// The product where K is no multiple of 32, so that rows start in the middle of a chunk or even
// of a byte. It decodes one row at a time to floats. Correct for any shape, and not tuned.
#pragma once

#include "stages/weights.h"

namespace nf4fuse {
namespace {

float dot_floats(const float* a, const float* b, int64_t count) {
  float partials[kClasses] = {};
  int64_t k = 0;
  for (; k + kClasses <= count; k += kClasses) {
    for (int c = 0; c < kClasses; c++) partials[c] += a[k + c] * b[k + c];
  }
  float total = 0;
  for (; k < count; k++) total += a[k] * b[k];
  for (float partial : partials) total += partial;
  return total;
}

void product_ragged(const Job& job, const Item& item, const Scratch& scratch) {
  for (int64_t r = 0; r < item.rows; r++) {
    decode_run(item.segment->weight, (item.first_row + r) * job.K, job.K, scratch.row);
    for (int64_t t = 0; t < item.tokens; t++) {
      const float* x = job.floats + (item.first_token + t) * job.K;
      scratch.tile[t * scratch.tile_stride + r] = dot_floats(x, scratch.row, job.K);
    }
  }
}

}  // namespace
}  // namespace nf4fuse
