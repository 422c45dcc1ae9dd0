#include "screen.h"

#include <sys/mman.h>

#include <algorithm>
#include <cmath>

#include "parallel.h"
#include "rowwise.h"

namespace nf4fuse {
namespace {

constexpr int64_t kMostTokens = 32;  // at a time, as each has a bound for every row
// A row that is computed alone costs about as much as this many of the whole head.
constexpr int64_t kRowCost = 32, kFewCandidates = 16;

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

// A logit under this, before it is rounded and capped, ends up under `best`.
double least_to_reach(double best, float softcap, DType dtype) {
  const double last_bit = dtype == DType::kBFloat16  ? 0x1p-7
                          : dtype == DType::kFloat16 ? 0x1p-10
                                                     : 0x1p-22;
  const auto unrounded = [&](double y) { return y - std::abs(y) * last_bit - 0x1p-24; };
  if (softcap > 0) {  // undoes apply_softcap, whose tanh errs by less than 1e-5
    const double tanh = unrounded(unrounded(best) / softcap) - 1e-5;
    best = tanh > -1 ? unrounded(std::atanh(tanh)) * softcap : -INFINITY;
  }
  return unrounded(best);
}

Tensor scalar_at(float* data, DType dtype) { return {data, dtype, {1, 1, 1, 1}, {}}; }

}  // namespace

Screen::Screen(const Head& head, const Machine& machine)
    : head_(head),
      kernels_(machine.kernels),
      rows_(round_up(head.weight.rows, kScreenRows)),
      width_(round_up(head.weight.columns, kScreenColumns)),
      codes_(new (std::nothrow) int8_t[rows_ * width_ + 64]),
      numbers_(3 * rows_) {
  float* numbers = numbers_.data();
  if (!codes_) throw std::bad_alloc();  // AddressSanitizer's throwing `new` would end the process
  auto* codes = reinterpret_cast<int8_t*>(round_up(reinterpret_cast<intptr_t>(codes_.get()), 64));
  copy_ = {codes, numbers, numbers + rows_, numbers + 2 * rows_, width_};
  ask_for_huge_pages(copy_.codes, rows_ * width_);
  const Buffer<float> scratch(5 * width_ * machine.threads);
  parallel_for(rows_ / kScreenRows, machine.threads, [&](int64_t item, int thread) {
    kernels_->copy_rows(head.weight.dense, head.bias, copy_, item * kScreenRows,
                        scratch.data() + 5 * width_ * thread);
  });
}

std::vector<int64_t> Screen::argmax(const Tensor& x, const Machine& machine) const {
  std::vector<int64_t> best;
  for (int64_t first = 0; first < x.shape[1]; first += kMostTokens) {
    append_best(x, first, std::min(kMostTokens, x.shape[1] - first), machine, best);
  }
  return best;
}

void Screen::append_best(const Tensor& x, int64_t first, int64_t count, const Machine& machine,
                         std::vector<int64_t>& best) const {
  const int64_t items = rows_ / kScreenRows;
  const Buffer<int32_t> pairs(count * width_ / 2);
  const Buffer<float> scratch(2 * width_), bounds(count * rows_), peaks(count * items);
  std::vector<ScreenToken> tokens(count);
  for (int64_t t = 0; t < count; t++) {
    tokens[t].pairs = pairs.data() + t * width_ / 2;
    tokens[t].bounds = bounds.data() + t * rows_;
    tokens[t].peaks = peaks.data() + t * items;
    kernels_->round_token(x, first + t, width_, scratch.data(), tokens[t]);
  }
  parallel_for(items, machine.threads, [&](int64_t item, int) {
    kernels_->bound_rows(copy_, item * kScreenRows, tokens.data(), count);
  });
  for (const ScreenToken& token : tokens) {
    Tensor own = x;
    own.data = static_cast<char*>(x.data) + first++ * x.stride[1] * size_of(x.dtype);
    own.shape[1] = 1;
    best.push_back(best_row(own, token, {machine.kernels, 1, false}));
  }
}

int64_t Screen::best_row(const Tensor& x, const ScreenToken& token, const Machine& machine) const {
  if (std::isinf(token.norm)) return kUndecided;
  const int64_t rows = head_.weight.rows;
  const float *bounds = token.bounds, *peaks = token.peaks;
  const int64_t item = std::max_element(peaks, peaks + rows_ / kScreenRows) - peaks;
  const float* own = bounds + item * kScreenRows;
  int64_t best = std::max_element(own, std::min(own + kScreenRows, bounds + rows)) - bounds;
  float largest = logit(x, best, machine);
  if (!std::isfinite(largest)) return kUndecided;

  double floor = least_to_reach(largest, head_.softcap, x.dtype);
  int64_t budget = kFewCandidates + rows / kRowCost;
  for (int64_t first = 0; first < rows; first += kScreenRows) {
    if (peaks[first / kScreenRows] < floor) continue;
    for (int64_t row = first; row < std::min(first + kScreenRows, rows); row++) {
      if (bounds[row] < floor || row == best) continue;
      const float value = logit(x, row, machine);
      if (!(value < INFINITY) || budget-- == 0) return kUndecided;
      if (value < largest || (value == largest && row > best)) continue;
      best = row;
      floor = least_to_reach(largest = value, head_.softcap, x.dtype);
    }
  }
  return best;
}

// With the bits that the whole head gives it.
float Screen::logit(const Tensor& x, int64_t row, const Machine& machine) const {
  alignas(64) float stored, value, scratch[2][16];
  Projection product{};
  product.x = x;
  product.num_segments = 1;
  Segment& segment = product.segments[0];
  segment.weight = head_.weight;
  segment.bias = head_.bias;
  const Tensor one = segment.out = scalar_at(&stored, x.dtype);
  segment.first_row = row;
  segment.run = 1;
  project(product, machine);

  const Tensor wide = scalar_at(&value, DType::kFloat32);
  const Rowwise cap{one, nullptr, {}, 1, {}, head_.softcap, {}, one},
      widen{one, nullptr, {}, 1, {}, 0, {}, wide};
  for (const Rowwise& op : {cap, widen}) machine.kernels->map_row(op, 0, scratch[0], scratch[1]);
  return value;
}

}  // namespace nf4fuse
