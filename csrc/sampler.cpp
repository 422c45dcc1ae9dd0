#include "sampler.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <functional>

#include "buffer.h"
#include "parallel.h"
#include "require.h"
#include "sampler_job.h"
#include "screen_job.h"

namespace nf4fuse {
namespace {

constexpr float kNever = -INFINITY;
constexpr float kMostNoise = 23;              // -log(2^-33), rounded up
constexpr int64_t kParallelLogits = 1 << 16;  // for fewer, waking the other threads takes longer
// A logit that is computed alone costs about as much as this many of the whole head.
constexpr int64_t kLogitCost = 32, kFewLogits = 64;

// log((1 + z) / (1 - z)), for |z| < 0.18. libm's last bit differs between machines.
float log_of_ratio(float z) {
  const float square = z * z;
  return z * (2 + square *
                      (2.0f / 3 + square * (2.0f / 5 + square * (2.0f / 7 + square * (2.0f / 9)))));
}

float logarithm(float x) {
  int exponent;
  float fraction = std::frexp(x, &exponent);
  if (fraction < 0.70710678f) {
    fraction *= 2;
    exponent--;
  }
  return exponent * 0.6931472f + log_of_ratio((fraction - 1) / (fraction + 1));
}

float gumbel_noise(uint32_t bits) {
  const float u = std::min((bits + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
  return -logarithm(u < 0.25f ? log_of_ratio(u / (2 - u)) : -logarithm(1 - u));
}

// It never makes a larger logit the smaller, so an upper bound stays an upper bound.
float edited(float logit, const Edit& edit) {
  if (edit.offset == -INFINITY) return FLT_MAX;
  if (logit == kNever || edit.offset == INFINITY) return kNever;
  return std::min((logit < 0 ? logit * edit.factor : logit / edit.factor) - edit.offset, FLT_MAX);
}

// The k-th largest. It reorders the values.
float kth_of(float* values, int64_t count, int64_t k) {
  std::nth_element(values, values + k - 1, values + count, std::greater<>());
  return values[k - 1];
}

// One thread's memory, for a row of that many runs.
struct RowScratch {
  float *values, *spare;  // [runs * kRunLogits]
  float* peaks;           // [runs]: no value of a run is above its peak
  char* is_exact;         // [runs * kRunLogits]
  float* x;               // [K]: the head's input
};

// One draw. Its values are logits or, until `settle`, their bounds.
class Sampler {
 public:
  Sampler(const Tensor& logits, const Exact* exact, const Draws& draws, const Draw& draw,
          const RowScratch& scratch, const Kernels& kernels)
      : draw_(draw),
        exact_(exact),
        kernels_(kernels),
        scratch_(scratch),
        values_(scratch.values),
        peaks_(scratch.peaks),
        size_(logits.shape[2]),
        runs_(ceil_div(size_, kRunLogits)),
        budget_(kFewLogits + size_ / kLogitCost),
        words_(draws.words) {
    kernels.read_token(logits, draw.slot, values_);
    std::fill(values_ + size_, values_ + runs_ * kRunLogits, kNever);
    kernels.find_peaks(values_, runs_, peaks_);
    if (!exact) return;
    std::fill_n(scratch.is_exact, size_, false);
    kernels.read_token(exact->x, draw.slot, scratch.x);
  }

  int64_t run() {
    const int64_t token = choose();
    return budget_ < 0 ? kUndecided : token;
  }

 private:
  int64_t choose() {
    if (!are_finite()) return kNotFinite;
    const bool is_edited = apply_edits();
    const int64_t likeliest = argmax();
    if (values_[likeliest] == kNever) {
      return !is_edited ? kNotFinite : exact_ ? kUndecided : kNoneAllowed;
    }
    if (draw_.inverse_temperature == 0) return likeliest;
    const bool has_top_k = draw_.top_k > 0 && draw_.top_k < size_;
    if (exact_ && draw_.tail_p > 0 && !has_top_k) return kUndecided;  // all logits count

    scoring_ = {values_[likeliest], draw_.inverse_temperature, {draw_.key[0], draw_.key[1]}};
    // The winner among all tokens is also the winner among any that include it.
    int64_t token = noisy_argmax(likeliest, kNever);
    if (values_[token] == scoring_.top) return token;
    const float floor = has_top_k ? kth_largest(draw_.top_k) : kNever;
    if (values_[token] < floor) token = noisy_argmax(likeliest, floor);
    while (draw_.tail_p > 0 && values_[token] != scoring_.top) {
      const Masses masses = kernels_.weigh(values_, peaks_, runs_, scoring_, floor, values_[token]);
      if (masses.above * draw_.tail_p < masses.rest * draw_.top_p) break;
      token = noisy_argmax(likeliest, std::nextafter(values_[token], INFINITY));
    }
    return token;
  }

  // A ban must not hide a NaN. And a bound that is infinite says nothing.
  bool are_finite() {
    bool has_finite = false;
    for (int64_t run = 0; run < runs_; run++) {
      has_finite |= peaks_[run] > kNever;
      if (peaks_[run] < INFINITY) continue;
      if (!exact_) return false;
      for (int64_t i = run * kRunLogits; i < (run + 1) * kRunLogits; i++) {
        if (values_[i] == INFINITY && !((values_[i] = compute(i)) < INFINITY)) return false;
      }
      kernels_.find_peaks(values_ + run * kRunLogits, 1, peaks_ + run);
    }
    return has_finite;
  }

  // Gives whether there were any, or a mask.
  bool apply_edits() {
    for (int64_t first = 0; draw_.mask >= 0 && first < size_; first += 32) {
      const uint32_t allowed = words_[draw_.mask + first / 32];
      for (uint32_t refused = ~allowed; refused && allowed; refused &= refused - 1) {
        values_[first + __builtin_ctz(refused)] = kNever;
      }
      if (!allowed) std::fill_n(values_ + first, 32, kNever);
    }
    for (const Edit* edit = first_edit(); edit != end_of_edits(); edit++) {
      if (0 <= edit->token && edit->token < size_) {
        values_[edit->token] = edited(values_[edit->token], *edit);
      }
    }
    if (first_edit() == end_of_edits() && draw_.mask < 0) return false;
    kernels_.find_peaks(values_, runs_, peaks_);
    return true;
  }

  // The first of the largest.
  int64_t argmax() {
    int64_t best = top_of(std::max_element(peaks_, peaks_ + runs_) - peaks_);
    float largest = settle(best);
    if (!exact_) return best;
    for (int64_t run = 0; run < runs_; run++) {
      if (peaks_[run] < largest) continue;
      for (int64_t i = run * kRunLogits; i < (run + 1) * kRunLogits; i++) {
        const auto beats = [&](float value) {
          return value > largest || (value == largest && i < best);
        };
        if (!beats(values_[i]) || !beats(settle(i))) continue;
        best = i;
        largest = values_[i];
      }
    }
    return best;
  }

  // Gives the k-th largest logit, and makes all values at or above it exact.
  float kth_largest(int64_t k) {
    float* found = scratch_.spare;
    // Any k exact values give a floor, and the tops of the k highest runs a good one.
    const bool by_runs = k <= runs_;
    const float* tops = by_runs ? peaks_ : values_;
    const int64_t size = by_runs ? runs_ : size_;
    std::copy_n(tops, size, found);
    const float edge = kth_of(found, size, k);
    int64_t tried = 0;
    for (int64_t i = 0; i < size; i++) {
      if (tops[i] >= edge) found[tried++] = settle(by_runs ? top_of(i) : i);
    }
    const float floor = std::max(kth_of(found, tried, k), -FLT_MAX);
    int64_t count = 0;
    for (int64_t run = 0; run < runs_; run++) {
      if (peaks_[run] < floor) continue;
      for (int64_t i = run * kRunLogits; i < (run + 1) * kRunLogits; i++) {
        if (values_[i] >= floor && settle(i) >= floor) found[count++] = values_[i];
      }
    }
    return count < k ? kNever : kth_of(found, count, k);
  }

  // Among the logits from `floor` on that min-p keeps. Of equals, the first wins.
  int64_t noisy_argmax(int64_t likeliest, float floor) {
    const auto score = [&](float logit) {
      return (logit - scoring_.top) * scoring_.inverse_temperature;
    };
    const auto is_kept = [&](float logit) {
      return logit >= floor && score(logit) >= draw_.log_min_p;
    };
    int64_t best = likeliest;
    float largest = gumbel_noise(noise_bits(scoring_, best));
    alignas(64) float bounds[kRunLogits];
    for (int64_t run = 0; run < runs_; run++) {
      const int64_t first = run * kRunLogits;
      if (!is_kept(peaks_[run]) || score(peaks_[run]) + kMostNoise < largest) continue;
      if (kernels_.bound_noisy(values_ + first, first, scoring_, bounds) < largest) continue;
      for (int64_t i = first; i < first + kRunLogits; i++) {
        if (bounds[i - first] < largest || !is_kept(values_[i])) continue;
        const float noise = gumbel_noise(noise_bits(scoring_, i));
        const auto beats = [&](float logit) {
          const float noisy = score(logit) + noise;
          return is_kept(logit) && (noisy > largest || (noisy == largest && i < best));
        };
        if (!beats(values_[i]) || !beats(settle(i))) continue;
        best = i;
        largest = score(values_[i]) + noise;
      }
    }
    return best;
  }

  int64_t top_of(int64_t run) const {
    const float* first = values_ + run * kRunLogits;
    return std::max_element(first, first + kRunLogits) - values_;
  }

  // Makes a token's value exact, and gives it.
  float settle(int64_t token) {
    if (!exact_ || values_[token] == kNever || scratch_.is_exact[token]) return values_[token];
    float logit = compute(token);
    if (std::isnan(logit)) budget_ = -1;  // a finite bound rules that out
    if (budget_ < 0) return values_[token];
    for (const Edit* edit = first_edit(); edit != end_of_edits(); edit++) {
      if (edit->token == token) logit = edited(logit, *edit);
    }
    scratch_.is_exact[token] = true;
    return values_[token] = logit;
  }

  // Once the budget is spent, the result is dropped, and so anything will do.
  float compute(int64_t token) {
    if (--budget_ < 0) return 0;
    return kernels_.head_logit(exact_->head, scratch_.x, exact_->x.dtype, token);
  }

  const Edit* first_edit() const { return reinterpret_cast<const Edit*>(words_ + draw_.edits[0]); }
  const Edit* end_of_edits() const {
    return reinterpret_cast<const Edit*>(words_ + draw_.edits[kEditLists]);
  }

  const Draw& draw_;
  const Exact* exact_;
  const Kernels& kernels_;
  const RowScratch scratch_;
  float *values_, *peaks_;
  const int64_t size_, runs_;
  int64_t budget_;  // of logits to compute
  const int32_t* words_;
  Scoring scoring_{};
};

}  // namespace

void check_draws(const Draws& draws, int64_t size, int64_t slots, int64_t vocabulary) {
  constexpr int64_t kDrawWords = sizeof(Draw) / 4, kEditWords = sizeof(Edit) / 4;
  require(size > 0 && draws.count() >= 0 && draws.count() * kDrawWords < size, "the draws",
          "are cut short");
  require(vocabulary > 0 && vocabulary < 1 << 30, "the logits", "have an impossible width");
  for (int64_t i = 0; i < draws.count(); i++) {
    const Draw& draw = draws[i];
    const int64_t first = draw.edits[0], end = draw.edits[kEditLists];
    require(0 <= draw.slot && draw.slot < slots, "a draw", "has no logits");
    require(0 <= draw.inverse_temperature && draw.inverse_temperature <= FLT_MAX, "a draw",
            "has an impossible temperature");
    require(0 <= first && first <= end && end <= size && (end - first) % kEditWords == 0,
            "a draw's edits", "are cut short");
    require(draw.mask < 0 || draw.mask + ceil_div(vocabulary, 32) <= size, "a draw's mask",
            "is cut short");
    for (int64_t at = first; at < end; at += kEditWords) {
      const Edit& edit = *reinterpret_cast<const Edit*>(draws.words + at);
      require(0 < edit.factor && edit.factor <= FLT_MAX && !std::isnan(edit.offset), "an edit",
              "could give NaN");
    }
  }
}

void sample(const Tensor& logits, const Exact* exact, const Draws& draws, int64_t* tokens,
            const Machine& machine) {
  const int64_t count = draws.count();
  const int64_t size = round_up(logits.shape[2], kRunLogits);
  const int64_t peaks = round_up(size / kRunLogits, 16);
  const int64_t room = 2 * size + size / 4 + peaks + (exact ? round_up(exact->x.shape[2], 16) : 0);
  const int threads =
      count * size >= kParallelLogits ? std::min<int64_t>(count, machine.threads) : 1;
  const Buffer<float> memory(room * threads);
  parallel_for(count, threads, [&](int64_t i, int thread) {
    float* values = memory.data() + room * thread;
    float* rest = values + 2 * size;
    const RowScratch scratch{values, values + size, rest, reinterpret_cast<char*>(rest + peaks),
                             rest + peaks + size / 4};
    tokens[i] = Sampler(logits, exact, draws, draws[i], scratch, *machine.kernels).run();
  });
}

}  // namespace nf4fuse
