// From one query's scores in one tile to its weights, and from its tiles to its result.
//
// exp and tanh are our own, and sums have 16 classes, so that every instruction set agrees.
#pragma once

#include "attention_job.h"
#include "stages/numbers.h"

namespace nf4fuse {
namespace {

constexpr float kHidden = -__builtin_inff();
constexpr float kLowestFloat = -__FLT_MAX__;

// e^x for x <= 0, within 1e-6 of itself. Below -60 it is 0, which keeps slow subnormals out of the
// sums.
template <class Isa>
NF4FUSE_INLINE typename Isa::Float exponential(typename Isa::Float x) {
  using Float = typename Isa::Float;
  // A minimax fit of 2^f for |f| <= 1/2, exact at 0.
  constexpr float kPowers[] = {0.0013264746f, 0.00967152f, 0.05550734f, 0.24022242f, 0.693147f, 1};
  // Beside 1.5 * 2^23 a float's last bit is worth 1, so its low bits become the biased exponent.
  const Float log2e = Isa::broadcast(0x1.715476p0f), magic = Isa::broadcast(0x1.8p23f + 127);
  const Float whole = Isa::fma(x, log2e, magic), fraction = Isa::fma(x, log2e, magic - whole);
  Float power = Isa::broadcast(kPowers[0]);
  NF4FUSE_UNROLL for (int i = 1; i < 6; i++) {
    power = Isa::fma(power, fraction, Isa::broadcast(kPowers[i]));
  }
  const Float result = power * bit_cast<Float>(bit_cast<typename Isa::Int>(whole) << 23);
  return x < -60.0f ? Float{} : result;
}

// Near 0 the quotient cancels, and a large cap would magnify that, so a series takes over.
template <class Isa>
NF4FUSE_INLINE typename Isa::Float hyperbolic_tangent(typename Isa::Float x) {
  const auto size = x < 0.0f ? -x : x, e = exponential<Isa>(size * -2.0f), square = x * x;
  const auto far = (1.0f - e) / (1.0f + e);
  const auto series = ((square * (-17.0f / 315) + 2.0f / 15) * square - 1.0f / 3) * square;
  return size < 0.25f ? x + x * series : x < 0.0f ? -far : far;
}

// Reads a mask as what it adds to the scores. A float mask hides at its dtype's lowest value.
void read_mask(const Tensor& mask, int64_t offset, int64_t count, float* __restrict values) {
  const int64_t stride = mask.stride[3];
  if (mask.dtype == DType::kBool) {
    const uint8_t* from = static_cast<const uint8_t*>(mask.data) + offset;
    if (stride == 1) {
      for (int64_t i = 0; i < count; i++) values[i] = from[i] ? 0 : kHidden;
    } else {
      for (int64_t i = 0; i < count; i++) values[i] = from[i * stride] ? 0 : kHidden;
    }
    return;
  }
  read(mask, offset, stride, count, values);
  const float lowest = mask.dtype == DType::kFloat16    ? Float16::widen(0xfbff)
                       : mask.dtype == DType::kBFloat16 ? BFloat16::widen(0xff7f)
                                                        : kLowestFloat;
  for (int64_t i = 0; i < count; i++) values[i] = values[i] <= lowest ? kHidden : values[i];
}

// A row that hides everything starts at `length`.
Span scan_mask(const Attention& a, int64_t mask_row, float* values) {
  const int64_t heads = a.mask.shape[1], T = a.mask.shape[2];
  const int64_t offset =
      offset_of(a.mask, mask_row / T / heads, mask_row / T % heads, mask_row % T);
  read_mask(a.mask, offset, a.length, values);
  int64_t first = 0, end = a.length;
  while (first < end && values[first] == kHidden) first++;
  while (first < end && values[end - 1] == kHidden) end--;
  return {first, end, largest_magnitude(values + first, end - first) == 0};
}

// A hidden key stays hidden whatever it holds.
NF4FUSE_INLINE void add_offsets(const float* __restrict offsets, int count,
                                float* __restrict scores) {
  for (int i = 0; i < count; i++)
    scores[i] = offsets[i] == kHidden ? kHidden : scores[i] + offsets[i];
}

struct Query {
  int64_t batch, head, token;
  Span keys;
};

// scores[i] belongs to key base + i. Those in [first, end) get their cap, biases and mask.
template <class Isa>
NF4FUSE_INLINE void adjust_scores(const Attention& a, const Query& query, int64_t base, int first,
                                  int end, float* __restrict scores, float* __restrict buffer) {
  if (const float cap = a.softcap; cap > 0) {
    for (int i = first / Isa::kLanes * Isa::kLanes; i < end; i += Isa::kLanes) {
      Isa::store(scores + i, hyperbolic_tangent<Isa>(Isa::load(scores + i) * (1 / cap)) * cap);
    }
  }
  if (a.slopes) {
    const float slope = a.slopes[query.head];
    const float distance = base - (a.length - a.q.shape[2] + query.token);
    for (int i = first; i < end; i++) scores[i] += slope * (distance + i);
  }
  const auto start = [&](const Tensor& tensor) {
    return offset_of(tensor, query.batch, query.head, query.token, base + first);
  };
  if (a.bias.data) {
    read(a.bias, start(a.bias), a.bias.stride[3], end - first, buffer);
    add_offsets(buffer, end - first, scores + first);
  }
  if (!query.keys.solid) {
    read_mask(a.mask, start(a.mask), end - first, buffer);
    add_offsets(buffer, end - first, scores + first);
  }
}

// Turns scores[first, end) into weights, with zeros around them up to multiples of 16. Writes the
// largest score and the sum of the weights to `statistics`.
template <class Isa>
NF4FUSE_INLINE void to_weights(float* scores, int first, int end, float* statistics) {
  using Float = typename Isa::Float;
  constexpr int kLanes = Isa::kLanes, kVectors = 16 / kLanes;
  while (first % 16) scores[--first] = kHidden;
  while (end % 16) scores[end++] = kHidden;

  alignas(64) float lanes[16];
  Float tops[kVectors], sums[kVectors] = {};
  for (Float& top : tops) top = Isa::broadcast(kLowestFloat);  // finite, to be subtracted
  for (int i = first; i < end; i += 16) {
    NF4FUSE_UNROLL for (int v = 0; v < kVectors; v++) {
      const Float score = Isa::load(scores + i + v * kLanes);
      tops[v] = score > tops[v] ? score : tops[v];
    }
  }
  for (int v = 0; v < kVectors; v++) Isa::store(lanes + v * kLanes, tops[v]);
  const float top = fold(lanes, [](auto a, auto b) { return a > b ? a : b; });

  for (int i = first; i < end; i += 16) {
    NF4FUSE_UNROLL for (int v = 0; v < kVectors; v++) {
      const Float weights = exponential<Isa>(Isa::load(scores + i + v * kLanes) - top);
      Isa::store(scores + i + v * kLanes, weights);
      sums[v] = sums[v] + weights;
    }
  }
  for (int v = 0; v < kVectors; v++) Isa::store(lanes + v * kLanes, sums[v]);
  statistics[0] = top;
  statistics[1] = fold(lanes, [](auto a, auto b) { return a + b; });
}

NF4FUSE_INLINE void clear_partial(float* partial, int64_t width) {
  for (int64_t d = 0; d < width + kPartialExtra; d++) partial[d] = 0;
  partial[width] = kLowestFloat;
}

template <class Isa>
NF4FUSE_INLINE void merge_partial(const float* part, float* total, int64_t D, int64_t width) {
  const float top = greatest(part[width], total[width]);
  const auto keep = exponential<Isa>(Isa::broadcast(total[width] - top));
  const auto gain = exponential<Isa>(Isa::broadcast(part[width] - top));
  for (int64_t d = 0; d < D; d += Isa::kLanes) {
    Isa::store(total + d, Isa::fma(Isa::load(part + d), gain, Isa::load(total + d) * keep));
  }
  float sums[Isa::kLanes];
  Isa::store(sums, gain * part[width + 1] + keep * total[width + 1]);
  total[width] = top;
  total[width + 1] = sums[0];
}

// Adds a head's sink to the largest score and the sum of the weights of one of its queries. Gives
// what the query's other weights are then multiplied by.
template <class Isa>
float add_sink(const Tensor& sinks, int64_t head, float* statistics) {
  float sink;
  read(sinks, head * sinks.stride[0], 1, 1, &sink);
  const float top = greatest(sink, statistics[0]);
  float keep[Isa::kLanes], weight[Isa::kLanes];
  Isa::store(keep, exponential<Isa>(Isa::broadcast(statistics[0] - top)));
  Isa::store(weight, exponential<Isa>(Isa::broadcast(sink - top)));
  statistics[0] = top;
  statistics[1] = statistics[1] * keep[0] + weight[0];
  return keep[0];
}

void store_result(const Tensor& out, const Query& query, float* total, int64_t width) {
  const float sum = total[width + 1], inverse = sum == 0 ? 0 : 1 / sum;
  // Adding 0 removes the sign that a hidden value may have left on a zero.
  for (int64_t d = 0; d < out.shape[3]; d++) total[d] = total[d] * inverse + 0.0f;
  const int64_t offset = offset_of(out, query.batch, query.head, query.token);
  write(out, offset, out.stride[3], out.shape[3], total);
}

}  // namespace
}  // namespace nf4fuse
