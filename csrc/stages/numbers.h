// Reads, writes and reduces runs of values, in loops that compilers vectorise.
//
// Everything in stages/ is compiled once per instruction set. It has internal linkage and uses no
// inline code from the standard library, or the linker could give every caller an AVX-512 copy.
#pragma once

#include <cstdint>

#include "job.h"

#define NF4FUSE_INLINE inline __attribute__((always_inline))
#define NF4FUSE_UNROLL _Pragma("GCC unroll 16")

namespace nf4fuse {
namespace {

template <class T>
NF4FUSE_INLINE T least(T a, T b) {
  return a < b ? a : b;
}

template <class T>
NF4FUSE_INLINE constexpr T greatest(T a, T b) {
  return a < b ? b : a;
}

template <class To, class From>
NF4FUSE_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

constexpr uint32_t kMagnitude = 0x7fffffff, kInfinity = 0x7f800000;

struct Float32 {
  using Stored = float;
  static float widen(float value) { return value; }
  static float narrow(float value) { return value; }
};

struct BFloat16 {
  using Stored = uint16_t;
  static float widen(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }
  static uint16_t narrow(float value) {
    const auto bits = bit_cast<uint32_t>(value);
    const uint32_t nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (bits & kMagnitude) > kInfinity ? 0x7fc0 : nearest_even;
  }
};

struct Float16 {
  using Stored = uint16_t;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static float widen(uint16_t half) {
    const uint32_t magnitude = half & 0x7fff;
    const auto subnormal = bit_cast<uint32_t>(static_cast<int32_t>(magnitude) * 0x1p-24f);
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kRebias : kRebias);
    return bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (half & 0x8000u) << 16);
  }

  static uint16_t narrow(float value) {
    const auto bits = bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & kMagnitude;
    // Beside 0.5, a float's last bit is worth 2^-24, so the addition does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) & 0x7ff;
    const uint32_t normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const uint32_t number = magnitude < kRebias + (1 << 23) ? subnormal : least(normal, 0x7c00u);
    return (magnitude > kInfinity ? 0x7e00 : number) | (bits >> 16 & 0x8000);
  }
};

template <class Body>
NF4FUSE_INLINE void with_format(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) return body(Float32{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  body(Float16{});
}

NF4FUSE_INLINE int64_t offset_of(const Tensor& t, int64_t i, int64_t j, int64_t k, int64_t l = 0) {
  return i * t.stride[0] + j * t.stride[1] + k * t.stride[2] + l * t.stride[3];
}

// Reads `count` elements of the tensor, `stride` apart, from element `offset` on.
void read(const Tensor& tensor, int64_t offset, int64_t stride, int64_t count,
          float* __restrict values) {
  with_format(tensor.dtype, [&](auto format) {
    const auto* from = static_cast<const typename decltype(format)::Stored*>(tensor.data) + offset;
    if (stride == 1) {
      for (int64_t i = 0; i < count; i++) values[i] = format.widen(from[i]);
    } else {
      for (int64_t i = 0; i < count; i++) values[i] = format.widen(from[i * stride]);
    }
  });
}

void write(const Tensor& tensor, int64_t offset, int64_t stride, int64_t count,
           const float* __restrict values) {
  with_format(tensor.dtype, [&](auto format) {
    auto* to = static_cast<typename decltype(format)::Stored*>(tensor.data) + offset;
    if (stride == 1) {
      for (int64_t i = 0; i < count; i++) to[i] = format.narrow(values[i]);
    } else {
      for (int64_t i = 0; i < count; i++) to[i * stride] = format.narrow(values[i]);
    }
  });
}

// One token of [B, T, width].
void read_token(const Tensor& x, int64_t token, float* values) {
  const int64_t offset = offset_of(x, token / x.shape[1], token % x.shape[1], 0);
  read(x, offset, x.stride[2], x.shape[2], values);
}

void write_token(const Tensor& x, int64_t token, const float* values) {
  const int64_t offset = offset_of(x, token / x.shape[1], token % x.shape[1], 0);
  write(x, offset, x.stride[2], x.shape[2], values);
}

void round_to(DType dtype, int64_t count, float* values) {
  with_format(dtype, [&](auto format) {
    for (int64_t i = 0; i < count; i++) values[i] = format.widen(format.narrow(values[i]));
  });
}

// As bits, so that a NaN is the largest of all.
NF4FUSE_INLINE uint32_t largest_magnitude(const float* values, int64_t count) {
  int32_t largest = 0;
  for (int64_t i = 0; i < count; i++) {
    largest = greatest<int32_t>(largest, bit_cast<uint32_t>(values[i]) & kMagnitude);
  }
  return largest;
}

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

// Combines 16 values in one fixed tree.
template <class Combine>
NF4FUSE_INLINE float fold(const float* values, const Combine& combine) {
  using Four = float __attribute__((vector_size(16)));
  Four parts[4];
  __builtin_memcpy(parts, values, sizeof(parts));
  const Four last = combine(combine(parts[0], parts[2]), combine(parts[1], parts[3]));
  return combine(combine(last[0], last[2]), combine(last[1], last[3]));
}

// Asks for the cache line `ahead` bytes past `base`, which need not exist.
NF4FUSE_INLINE void prefetch(const void* base, int64_t ahead) {
  __builtin_prefetch(static_cast<const char*>(base) + ahead, 0, 2);
}

}  // namespace
}  // namespace nf4fuse
