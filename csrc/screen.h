// Upper bounds of a dense head's logits, from an int8 copy that has half of its bytes.
//
// stages/screen_bounds.h has the proof. The sampler computes the few logits whose bounds could win,
// with the head's own arithmetic. So its token is that of the whole head, ties included.
#pragma once

#include <memory>
#include <vector>

#include "screen_job.h"

namespace nf4fuse {

class Screen {
 public:
  // It copies the weight as that is now.
  Screen(const Head& head, const Machine& machine);

  // x is [1, T, K], and `bounds` [1, T, the head's rows] in its dtype. A bound is infinite where
  // nothing is known.
  void bound(const Tensor& x, const Tensor& bounds, const Machine& machine) const;

 private:
  const Kernels* kernels_;  // whose layout the copy has
  int64_t rows_, width_;    // padded to whole items and to kScreenColumns
  std::unique_ptr<int8_t[]> codes_;
  std::vector<float> numbers_;
  ScreenCopy copy_;
};

}  // namespace nf4fuse
