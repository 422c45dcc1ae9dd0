// AVX2 with FMA and F16C. isa/scalar.cpp documents the traits.
#ifdef __x86_64__
#include <immintrin.h>

// Left as a loop, the tile has GCC copy its sums from register to register at each trip.
#define NF4FUSE_UNROLL_TILE NF4FUSE_UNROLL
#include "stages/kernels.h"

namespace nf4fuse {
namespace {

struct Avx2 {
  using Int = int32_t __attribute__((vector_size(32)));
  using Float = __m256;
  static constexpr int kLanes = 8;
  static constexpr int kMostRowTokens = 6;  // with more, the tiled kernel is the faster on Intel
  static constexpr int kRowStrips = 1;
  static constexpr int kTileTokens = 2;
  static constexpr int kFloatRows = 3;
  static constexpr int kPrefetchBytes = 4096;
  static constexpr bool kHasWinograd = true;

  static Int load_bytes(const uint8_t* from) {
    return load(reinterpret_cast<const int32_t*>(from));
  }

  static NF4FUSE_INLINE Int load_rows(const uint8_t* from, int64_t stride, int first, int rows) {
    const auto row = [&](int r) {
      return reinterpret_cast<const __m128i*>(from + least(r, rows - 1) * stride);
    };
    return _mm256_loadu2_m128i(row(first + 4), row(first));
  }

  static NF4FUSE_INLINE void transpose(Int r[4]) {
    const Int a = _mm256_unpacklo_epi32(r[0], r[1]), b = _mm256_unpacklo_epi32(r[2], r[3]);
    const Int c = _mm256_unpackhi_epi32(r[0], r[1]), d = _mm256_unpackhi_epi32(r[2], r[3]);
    r[0] = _mm256_unpacklo_epi64(a, b);
    r[1] = _mm256_unpackhi_epi64(a, b);
    r[2] = _mm256_unpacklo_epi64(c, d);
    r[3] = _mm256_unpackhi_epi64(c, d);
  }

  // By 16-bit words, so that the unpacks of decode end in the right lanes.
  static NF4FUSE_INLINE void transpose_codes(Int r[4]) {
    const Int a = _mm256_unpacklo_epi16(r[0], r[1]), b = _mm256_unpacklo_epi16(r[2], r[3]);
    const Int c = _mm256_unpackhi_epi16(r[0], r[1]), d = _mm256_unpackhi_epi16(r[2], r[3]);
    r[0] = _mm256_unpacklo_epi32(a, b);
    r[1] = _mm256_unpackhi_epi32(a, b);
    r[2] = _mm256_unpacklo_epi32(c, d);
    r[3] = _mm256_unpackhi_epi32(c, d);
  }

  static Int in_order(Int a) { return _mm256_permutevar8x32_epi32(a, Int{0, 4, 1, 5, 2, 6, 3, 7}); }
  static Int add_neighbours(Int a, Int b) {
    return add(_mm256_permute2x128_si256(a, b, 0x20), _mm256_permute2x128_si256(a, b, 0x31));
  }

  // Gives weights (0, 2), (1, 3), (4, 6), (5, 7).
  static NF4FUSE_INLINE void decode(Int codes, Int pairs[4]) {
    const Int nibble = _mm256_set1_epi8(15);
    const Int indices[2] = {(codes >> 4) & nibble, codes & nibble};
    NF4FUSE_UNROLL for (int i = 0; i < 2; i++) {
      const Int low = _mm256_shuffle_epi8(bit_cast<Int>(kLowBytes), indices[i]);
      const Int high = _mm256_shuffle_epi8(bit_cast<Int>(kHighBytes), indices[i]);
      pairs[i] = _mm256_unpacklo_epi8(low, high);
      pairs[i + 2] = _mm256_unpackhi_epi8(low, high);
    }
  }

  // vpermps reads three bits of each lane, and the fourth picks a half of the table.
  static NF4FUSE_INLINE Float decode_floats(const uint8_t* packed, int64_t first) {
    int32_t word;
    __builtin_memcpy(&word, packed + (first >> 1), sizeof(word));
    const Int codes = broadcast(word) >> Int{4, 0, 12, 8, 20, 16, 28, 24};
    const Float low = _mm256_permutevar8x32_ps(load(kCodes), codes);
    const Float high = _mm256_permutevar8x32_ps(load(kCodes + 8), codes);
    return _mm256_blendv_ps(low, high, Float(_mm256_slli_epi32(codes, 28)));
  }

  static void widen_bytes(Int bytes, Int pairs[2]) {
    pairs[0] = _mm256_srai_epi16(_mm256_slli_epi16(bytes, 8), 8);
    pairs[1] = _mm256_srai_epi16(bytes, 8);
  }

  static void round_to_pairs(const float* values, float factor, int32_t* pairs) {
    const auto round = [&](int i) {
      return _mm256_shuffle_epi32(_mm256_cvtps_epi32(load(values + i) * factor), 0xD8);
    };
    for (int i = 0; i < 32; i += 16) {
      const Int words = _mm256_permute4x64_epi64(_mm256_packs_epi32(round(i), round(i + 8)), 0xD8);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(pairs + i / 2), words);
    }
  }

  static void dot(Int& sum, Int a, Int b) {
    sum = _mm256_add_epi32(sum, _mm256_madd_epi16(a, b));
    asm("" : "+x"(sum));  // or GCC regroups the additions, and spills the products
  }

  // Volatile, or GCC loads a whole tile's weights first, and spills them.
  static Int keep(Int a) {
    asm volatile("" : "+x"(a));
    return a;
  }
  static Int add_pairs(Int a, Int b) { return _mm256_add_epi16(a, b); }
  static Int negate(Int a) { return _mm256_sub_epi32(Int{}, a); }

  static Int add(Int a, Int b) { return _mm256_add_epi32(a, b); }
  static Float to_float(Int a) { return _mm256_cvtepi32_ps(a); }
  static Float fma(Float a, Float b, Float c) { return _mm256_fmadd_ps(a, b, c); }
  static Int broadcast(int32_t a) { return _mm256_set1_epi32(a); }
  static Float broadcast(float a) { return _mm256_set1_ps(a); }
  static Int load(const int32_t* from) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  }
  static Float load(const float* from) { return _mm256_loadu_ps(from); }
  static Float widen(Float32, const float* from) { return load(from); }
  static Float widen(BFloat16, const uint16_t* from) {
    // Value i goes to the upper half of lane i. An index of 0x80 gives zero.
    const Int spread = Int{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
    return Float(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_halves(from)), spread));
  }
  static Float widen(Float16, const uint16_t* from) { return _mm256_cvtph_ps(load_halves(from)); }
  static Float pin(Float a) {
    asm("" : "+x"(a));
    return a;
  }
  static Float look_up(const float table[256], const uint8_t* i) {
    return _mm256_setr_ps(table[i[0]], table[i[1]], table[i[2]], table[i[3]], table[i[4]],
                          table[i[5]], table[i[6]], table[i[7]]);
  }
  static void store(float* to, Float a) { _mm256_storeu_ps(to, a); }

 private:
  static __m128i load_halves(const uint16_t* from) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  }

  static constexpr auto kLowBytes = level_bytes<32>(0), kHighBytes = level_bytes<32>(8);
};

}  // namespace

extern const Kernels kAvx2 = make_kernels<Avx2>("avx2");

}  // namespace nf4fuse
#endif
