// Finds each token's likeliest successor under a dense head, from half of the head's bytes.
//
// An int8 copy gives every logit an upper bound (stages/screen_bounds.h has the proof). Only rows
// whose bound reaches the best logit so far can win, and those go through the head's own ops. So
// the answer is that of the whole head, ties included.
#pragma once

#include <vector>

#include "buffer.h"
#include "projection.h"
#include "screen_job.h"

namespace nf4fuse {

// logits = cap(x @ weight.T + bias)
struct Head {
  Weight weight;  // dense, with at most kMostScreenColumns
  Tensor bias;
  float softcap;  // 0 for none
};

constexpr int64_t kUndecided = -1;

class Screen {
 public:
  // It copies the weight as that is now, and the head's memory must outlive it.
  Screen(const Head& head, const Machine& machine);

  // For x of [1, T, K], the first of each token's largest logits. That is kUndecided if it is not
  // finite, or if so many rows could win that the whole head would be faster.
  std::vector<int64_t> argmax(const Tensor& x, const Machine& machine) const;

 private:
  void append_best(const Tensor& x, int64_t first, int64_t count, const Machine& machine,
                   std::vector<int64_t>& best) const;
  int64_t best_row(const Tensor& x, const ScreenToken& token, const Machine& machine) const;
  float logit(const Tensor& x, int64_t row, const Machine& machine) const;

  Head head_;
  const Kernels* kernels_;  // whose layout the copy has
  int64_t rows_, width_;    // padded to whole items and to kScreenColumns
  std::unique_ptr<int8_t[]> codes_;
  std::vector<float> numbers_;
  ScreenCopy copy_;
};

}  // namespace nf4fuse
