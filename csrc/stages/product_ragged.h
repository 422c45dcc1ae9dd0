// The product where K is no multiple of 32, so that rows start in the middle of a chunk or even
// of a byte. It decodes one row at a time to floats. Correct for any shape, and not tuned.
#pragma once

#include "stages/weights.h"

namespace nf4fuse {
namespace {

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
