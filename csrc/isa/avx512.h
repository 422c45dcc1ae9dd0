// AVX-512, with or without VNNI. isa/scalar.cpp documents the traits.
#pragma once

#if defined(__GNUC__) && !defined(__clang__)
// GCC 12 takes the "undefined" operand inside its own intrinsics for a mistake.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

// Left as a loop, the plain tile has GCC copy its sums from register to register at each trip.
#define NF4FUSE_UNROLL_TILE NF4FUSE_UNROLL
#define NF4FUSE_UNROLL_WINOGRAD _Pragma("GCC unroll 2")
#include "stages/kernels.h"

namespace nf4fuse {
namespace {

template <bool HasVnni>
struct Avx512 {
  // Not __m512i, whose 64-bit lanes make GCC copy the accumulators on every trip of a loop.
  using Int = int32_t __attribute__((vector_size(64)));
  using Float = __m512;
  static constexpr int kLanes = 16;
  static constexpr int kMostRowTokens = kRowTokens;
  static constexpr int kRowStrips = 2;
  static constexpr int kTileTokens = 4;
  static constexpr int kFloatRows = 6;
  static constexpr int kPrefetchBytes = 4096;
  static constexpr bool kHasWinograd = true;

  static Int load_bytes(const uint8_t* from) { return _mm512_loadu_si512(from); }

  static NF4FUSE_INLINE Int load_rows(const uint8_t* from, int64_t stride, int first, int rows) {
    const auto row = [&](int r) {
      return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + least(r, rows - 1) * stride));
    };
    const __m512i two = _mm512_inserti32x4(_mm512_castsi128_si512(row(first)), row(first + 4), 1);
    return _mm512_inserti32x4(_mm512_inserti32x4(two, row(first + 8), 2), row(first + 12), 3);
  }

  static NF4FUSE_INLINE void transpose(Int r[4]) {
    const Int a = _mm512_unpacklo_epi32(r[0], r[1]), b = _mm512_unpacklo_epi32(r[2], r[3]);
    const Int c = _mm512_unpackhi_epi32(r[0], r[1]), d = _mm512_unpackhi_epi32(r[2], r[3]);
    r[0] = _mm512_unpacklo_epi64(a, b);
    r[1] = _mm512_unpackhi_epi64(a, b);
    r[2] = _mm512_unpacklo_epi64(c, d);
    r[3] = _mm512_unpackhi_epi64(c, d);
  }
  static NF4FUSE_INLINE void transpose_codes(Int r[4]) { transpose(r); }

  static Int in_order(Int a) {
    return _mm512_permutexvar_epi32(Int{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}, a);
  }
  static Int add_neighbours(Int a, Int b) {
    const Int even = {0, 8, 1, 9, 2, 10, 3, 11, 16, 24, 17, 25, 18, 26, 19, 27};
    return add(_mm512_permutex2var_epi32(a, even, b), _mm512_permutex2var_epi32(a, even + 4, b));
  }

  // Gives weights (0, 4), (1, 5), (2, 6), (3, 7). vpermw reads five bits of each word; with the
  // table held twice, the fifth needs no mask.
  static NF4FUSE_INLINE void decode(Int codes, Int pairs[4]) {
    const Int table = _mm512_broadcast_i64x4(*reinterpret_cast<const __m256i*>(kLevels));
    pairs[0] = _mm512_permutexvar_epi16(_mm512_srli_epi16(codes, 4), table);
    pairs[1] = _mm512_permutexvar_epi16(codes, table);
    pairs[2] = _mm512_permutexvar_epi16(_mm512_srli_epi16(codes, 12), table);
    pairs[3] = _mm512_permutexvar_epi16(_mm512_srli_epi16(codes, 8), table);
  }

  // vpermps reads four bits of each lane.
  static NF4FUSE_INLINE Float decode_floats(const uint8_t* packed, int64_t first) {
    const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(packed + (first >> 1)));
    const Int doubled = _mm512_cvtepu8_epi32(_mm_unpacklo_epi8(bytes, bytes));
    const Int shifts = {4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0};
    return _mm512_permutexvar_ps(doubled >> shifts, load(kCodes));
  }

  static void widen_bytes(Int bytes, Int pairs[2]) {
    pairs[0] = _mm512_srai_epi16(_mm512_slli_epi16(bytes, 8), 8);
    pairs[1] = _mm512_srai_epi16(bytes, 8);
  }

  static void round_to_pairs(const float* values, float factor, int32_t* pairs) {
    // The low word of value i is word 2i of the two vectors.
    alignas(64) static constexpr uint16_t kOrder[32] = {0,  8,  2,  10, 4,  12, 6,  14, 16, 24, 18,
                                                        26, 20, 28, 22, 30, 32, 40, 34, 42, 36, 44,
                                                        38, 46, 48, 56, 50, 58, 52, 60, 54, 62};
    const Int low = _mm512_cvtps_epi32(load(values) * factor);
    const Int high = _mm512_cvtps_epi32(load(values + 16) * factor);
    _mm512_storeu_si512(pairs, _mm512_permutex2var_epi16(low, _mm512_load_si512(kOrder), high));
  }

  // With intrinsics, GCC copies every accumulator before each use.
  static void dot(Int& sum, Int a, Int b) {
    if constexpr (HasVnni) {
      asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    } else {
      asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(_mm512_madd_epi16(a, b)));
    }
  }

  // Pins a loaded value to a register, where the compiler would load it again for each use.
  static Int keep(Int a) {
    asm("" : "+v"(a));
    return a;
  }
  static Int add_pairs(Int a, Int b) { return _mm512_add_epi16(a, b); }
  static Int negate(Int a) { return _mm512_sub_epi32(Int{}, a); }

  static Int add(Int a, Int b) { return _mm512_add_epi32(a, b); }
  static Float to_float(Int a) { return _mm512_cvtepi32_ps(a); }
  static Float fma(Float a, Float b, Float c) { return _mm512_fmadd_ps(a, b, c); }
  static Int broadcast(int32_t a) { return _mm512_set1_epi32(a); }
  static Float broadcast(float a) { return _mm512_set1_ps(a); }
  static Int load(const int32_t* from) { return _mm512_loadu_si512(from); }
  static Float load(const float* from) { return _mm512_loadu_ps(from); }
  static Float widen(Float32, const float* from) { return load(from); }
  static Float widen(BFloat16, const uint16_t* from) {
    const Int spread = Int{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
    const Int halves = _mm512_castsi256_si512(load_halves(from));
    return Float(_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, spread, halves));
  }
  static Float widen(Float16, const uint16_t* from) { return _mm512_cvtph_ps(load_halves(from)); }
  static Float pin(Float a) {
    asm("" : "+v"(a));
    return a;
  }

  // A permute looks up 32 entries; the upper three bits of each index choose among eight of those.
  static Float look_up(const float table[256], const uint8_t* indices) {
    const Int i = _mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(indices)));
    Float found[8];
    NF4FUSE_UNROLL for (int j = 0; j < 8; j++) {
      found[j] = _mm512_permutex2var_ps(load(table + 32 * j), i, load(table + 32 * j + 16));
    }
    NF4FUSE_UNROLL for (int half = 4; half > 0; half /= 2) {
      const __mmask16 upper = _mm512_test_epi32_mask(i, broadcast(32 * half));
      NF4FUSE_UNROLL for (int j = 0; j < half; j++) {
        found[j] = _mm512_mask_blend_ps(upper, found[j], found[j + half]);
      }
    }
    return found[0];
  }
  static void store(float* to, Float a) { _mm512_storeu_ps(to, a); }

 private:
  static __m256i load_halves(const uint16_t* from) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  }
};

}  // namespace
}  // namespace nf4fuse
