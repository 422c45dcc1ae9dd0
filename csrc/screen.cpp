#include "screen.h"

#include <sys/mman.h>

#include <algorithm>

#include "buffer.h"
#include "parallel.h"

namespace nf4fuse {
namespace {

constexpr int64_t kMostTokens = 64;  // at a time, so that they stay in the cache

// Mapping the copy in small pages would take longer than filling it.
void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kPage = 1 << 21;
  const auto start = reinterpret_cast<intptr_t>(data), first = round_up(start, kPage);
  if (first < start + bytes) {
    madvise(reinterpret_cast<void*>(first), start + bytes - first, MADV_HUGEPAGE);
  }
#endif
}

}  // namespace

Screen::Screen(const Head& head, const Machine& machine)
    : kernels_(machine.kernels),
      rows_(round_up(head.weight.rows, kScreenRows)),
      width_(round_up(head.weight.columns, kScreenColumns)),
      codes_(new (std::nothrow) int8_t[rows_ * width_ + 64]),
      numbers_(3 * rows_) {
  float* numbers = numbers_.data();
  if (!codes_) throw std::bad_alloc();  // AddressSanitizer's throwing `new` would end the process
  auto* codes = reinterpret_cast<int8_t*>(round_up(reinterpret_cast<intptr_t>(codes_.get()), 64));
  copy_ = {codes, numbers, numbers + rows_, numbers + 2 * rows_, width_, head.softcap};
  ask_for_huge_pages(copy_.codes, rows_ * width_);
  const Buffer<float> scratch(5 * width_ * machine.threads);
  parallel_for(rows_ / kScreenRows, machine.threads, [&](int64_t item, int thread) {
    kernels_->copy_rows(head.weight.dense, head.bias, copy_, item * kScreenRows,
                        scratch.data() + 5 * width_ * thread);
  });
}

void Screen::bound(const Tensor& x, const Tensor& bounds, const Machine& machine) const {
  const Buffer<int32_t> pairs(std::min(kMostTokens, x.shape[1]) * width_ / 2);
  const Buffer<float> scratch(2 * width_);
  ScreenToken tokens[kMostTokens];
  for (int64_t first = 0; first < x.shape[1]; first += kMostTokens) {
    const int64_t count = std::min(kMostTokens, x.shape[1] - first);
    for (int64_t t = 0; t < count; t++) {
      tokens[t].pairs = pairs.data() + t * width_ / 2;
      tokens[t].offset = (first + t) * bounds.stride[1];
      kernels_->round_token(x, first + t, width_, scratch.data(), tokens[t]);
    }
    parallel_for(rows_ / kScreenRows, machine.threads, [&](int64_t item, int) {
      kernels_->bound_rows(copy_, item * kScreenRows, tokens, count, bounds);
    });
  }
}

}  // namespace nf4fuse
