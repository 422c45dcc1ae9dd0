// The sampler's passes over a row of logits. Only `weigh` decides anything by its rounding, and it
// adds in one fixed order. So every instruction set draws the same token.
#pragma once

#include "sampler_job.h"
#include "stages/softmax.h"

namespace nf4fuse {
namespace {

// Of kRunLogits values, none of which is NaN.
NF4FUSE_INLINE float peak_of(const float* values) {
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  float tops[16];
  for (int i = 0; i < 16; i++) {
    tops[i] = larger(larger(values[i], values[i + 16]), larger(values[i + 32], values[i + 48]));
  }
  return fold(tops, larger);
}

// Each NaN becomes infinity.
void find_peaks(float* __restrict values, int64_t runs, float* __restrict peaks) {
  for (int64_t run = 0; run < runs; run++, values += kRunLogits) {
    for (int i = 0; i < kRunLogits; i++) values[i] = least(values[i], __builtin_inff());
    peaks[run] = peak_of(values);
  }
}

// For a run of tokens, upper bounds of their scores plus their noise. Gives the largest.
//
// The noise is under -log(u), where u is the hash as a fraction. And a float's bits, read as a
// number with 23 places after the point, are at most its logarithm to base 2, plus 127.
float bound_noisy(const float* __restrict values, int64_t first, Scoring scoring,
                  float* __restrict bounds) {
  for (int i = 0; i < kRunLogits; i++) {
    const float scaled = static_cast<int32_t>(noise_bits(scoring, first + i) >> 1) + 0.25f;
    const float noise = (158.002f - bit_cast<int32_t>(scaled) * 0x1p-23f) * 0.6931472f;
    bounds[i] = (values[i] - scoring.top) * scoring.inverse_temperature + noise;
  }
  return peak_of(bounds);
}

// The masses of the logits from `floor` on, above `pivot` and not.
template <class Isa>
Masses weigh(const float* values, const float* peaks, int64_t runs, Scoring scoring, float floor,
             float pivot) {
  using Float = typename Isa::Float;
  constexpr int kLanes = Isa::kLanes, kVectors = kClasses / kLanes;
  constexpr int64_t kRunsASum = 16;  // or a long tail would be rounded away, term by term
  Masses total{0, 0};
  for (int64_t first = 0; first < runs; first += kRunsASum) {
    Float above[kVectors] = {}, rest[kVectors] = {};
    for (int64_t run = first; run < least(first + kRunsASum, runs); run++) {
      if (peaks[run] < floor) continue;
      NF4FUSE_UNROLL for (int v = 0; v < kRunLogits / kLanes; v++) {
        const Float x = Isa::load(values + run * kRunLogits + v * kLanes);
        const Float mass = exponential<Isa>((x - scoring.top) * scoring.inverse_temperature);
        const Float kept = x < floor ? Float{} : mass;
        above[v % kVectors] += x > pivot ? kept : Float{};
        rest[v % kVectors] += x > pivot ? Float{} : kept;
      }
    }
    const auto sum = [](const Float* vectors) {
      alignas(64) float classes[kClasses];
      NF4FUSE_UNROLL for (int v = 0; v < kVectors; v++)
          Isa::store(classes + v * kLanes, vectors[v]);
      return fold(classes, [](auto a, auto b) { return a + b; });
    };
    total.above += sum(above);
    total.rest += sum(rest);
  }
  return total;
}

}  // namespace
}  // namespace nf4fuse
