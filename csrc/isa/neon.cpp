// NEON, which every 64-bit ARM has. isa/scalar.cpp documents the traits.
//
// It has no multiply that adds neighbours. So a vector of pairs holds the four first values, and
// then the four second ones, and each half is one widening multiply-add.
#ifdef __aarch64__
#include <arm_neon.h>

#include "stages/kernels.h"

namespace nf4fuse {
namespace {

struct Neon {
  using Int = int32_t __attribute__((vector_size(16)));
  using Float = float __attribute__((vector_size(16)));
  static constexpr int kLanes = 4;
  static constexpr int kMostRowTokens = kRowTokens;
  static constexpr int kRowStrips = 1;
  static constexpr int kTileTokens = 4;
  static constexpr int kFloatRows = 3;
  static constexpr int kPrefetchBytes = 1024;
  static constexpr bool kHasWinograd = false;

  static Int load_bytes(const uint8_t* from) { return Int(vld1q_u8(from)); }
  static Int load_rows(const uint8_t* from, int64_t stride, int first, int rows) {
    return load_bytes(from + least(first, rows - 1) * stride);
  }

  static NF4FUSE_INLINE void transpose(Int r[4]) {
    const int32x4x2_t even = vzipq_s32(r[0], r[2]), odd = vzipq_s32(r[1], r[3]);
    for (int half = 0; half < 2; half++) {
      r[2 * half] = vzip1q_s32(even.val[half], odd.val[half]);
      r[2 * half + 1] = vzip2q_s32(even.val[half], odd.val[half]);
    }
  }

  // By bytes: the first byte of each lane, then the second of each, and so on.
  static NF4FUSE_INLINE void transpose_codes(Int r[4]) {
    const uint8x16x2_t even = vzipq_u8(bytes(r[0]), bytes(r[2]));
    const uint8x16x2_t odd = vzipq_u8(bytes(r[1]), bytes(r[3]));
    for (int half = 0; half < 2; half++) {
      r[2 * half] = Int(vzip1q_u8(even.val[half], odd.val[half]));
      r[2 * half + 1] = Int(vzip2q_u8(even.val[half], odd.val[half]));
    }
  }

  static Int in_order(Int a) { return a; }
  static Int add_neighbours(Int a, Int b) { return vpaddq_s32(a, b); }

  // Gives weights (0, 2), (1, 3), (4, 6), (5, 7).
  static NF4FUSE_INLINE void decode(Int codes, Int pairs[4]) {
    const uint8x16_t indices[2] = {vshrq_n_u8(bytes(codes), 4), bytes(codes & 0x0f0f0f0f)};
    NF4FUSE_UNROLL for (int i = 0; i < 2; i++) {
      const uint8x16_t low = vqtbl1q_u8(vld1q_u8(kLowBytes.bytes), indices[i]);
      const uint8x16_t high = vqtbl1q_u8(vld1q_u8(kHighBytes.bytes), indices[i]);
      pairs[i] = Int(vzip1q_u8(low, high));
      pairs[i + 2] = Int(vzip2q_u8(low, high));
    }
  }

  static Float decode_floats(const uint8_t* packed, int64_t first) {
    const uint8_t a = packed[first / 2], b = packed[first / 2 + 1];
    return Float{kCodes[a >> 4], kCodes[a & 15], kCodes[b >> 4], kCodes[b & 15]};
  }

  static void widen_bytes(Int bytes, Int pairs[2]) {
    const auto halves = int16x8_t(in_halves(bytes));
    pairs[0] = Int(vshrq_n_s16(vshlq_n_s16(halves, 8), 8));
    pairs[1] = Int(vshrq_n_s16(halves, 8));
  }

  static void round_to_pairs(const float* values, float factor, int32_t* pairs) {
    const auto round = [&](int i) { return bytes(vcvtnq_s32_f32(load(values + i) * factor)); };
    const uint8x16_t order = {0, 1, 8, 9, 4, 5, 12, 13, 16, 17, 24, 25, 20, 21, 28, 29};
    for (int i = 0; i < 32; i += 8) {
      const uint8x16x2_t both = {{round(i), round(i + 4)}};
      vst1q_s32(pairs + i / 2, Int(vqtbl2q_u8(both, order)));
    }
  }

  static void dot(Int& sum, Int a, Int b) {
    const auto x = int16x8_t(a), y = int16x8_t(b);
    sum = vmlal_high_s16(vmlal_s16(sum, vget_low_s16(x), vget_low_s16(y)), x, y);
  }

  static Int add(Int a, Int b) { return vaddq_s32(a, b); }
  static Float to_float(Int a) { return vcvtq_f32_s32(a); }
  static Float fma(Float a, Float b, Float c) { return vfmaq_f32(c, a, b); }
  static Int broadcast(int32_t pair) { return in_halves(vdupq_n_s32(pair)); }
  static Float broadcast(float a) { return vdupq_n_f32(a); }
  static Int load(const int32_t* pairs) { return in_halves(vld1q_s32(pairs)); }
  static Float load(const float* from) { return vld1q_f32(from); }
  static Float widen(Float32, const float* from) { return load(from); }
  static Float widen(BFloat16, const uint16_t* from) {
    return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(from), 16));
  }
  static Float widen(Float16, const uint16_t* from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
  }
  static Float pin(Float a) { return a; }
  static Float look_up(const float table[256], const uint8_t* i) {
    return Float{table[i[0]], table[i[1]], table[i[2]], table[i[3]]};
  }
  static void store(float* to, Float a) { vst1q_f32(to, a); }

 private:
  static uint8x16_t bytes(Int a) { return uint8x16_t(a); }
  static Int in_halves(Int pairs) {
    const uint8x16_t order = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    return Int(vqtbl1q_u8(bytes(pairs), order));
  }

  static constexpr auto kLowBytes = level_bytes<16>(0), kHighBytes = level_bytes<16>(8);
};

}  // namespace

extern const Kernels kNeon = make_kernels<Neon>("neon");

}  // namespace nf4fuse
#endif
