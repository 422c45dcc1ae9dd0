// Plain C++ for any CPU, and the definition of the traits that each instruction set provides.
#include "stages/kernels.h"

namespace nf4fuse {
namespace {

struct Scalar {
  using Int = uint32_t;  // per lane: an int32 that wraps, a pair of int16, or eight codes
  using Float = float;   // has arithmetic, comparisons and ?:
  static constexpr int kLanes = 1;
  static constexpr int kMostRowTokens = kRowTokens;  // see Kernels::row_tokens
  static constexpr int kRowStrips = 1;               // that the row kernel may take at once
  static constexpr int kTileTokens = 2;        // of the register tile, beside four vectors of rows
  static constexpr int kFloatRows = 2;         // the same, in attention
  static constexpr int kPrefetchBytes = 1024;  // how far ahead the row kernel asks for weights
  static constexpr bool kHasWinograd = false;  // if true, also keep, add_pairs and negate

  // Four vectors hold a piece of 16 bytes for each lane; transposing gives lane l its own piece,
  // bytes 4j to 4j + 3 in r[j]. transpose_codes does that in whichever form decode takes.
  static void transpose(Int[4]) {}
  static void transpose_codes(Int[4]) {}

  // Vector `first` of the four, such that lane l gets the piece at from + l * stride.
  // Only `rows` pieces may be read; the other lanes get anything.
  static Int load_rows(const uint8_t* from, int64_t, int first, int) {
    return load_bytes(from + 4 * first);
  }

  // One vector of consecutive bytes. Four of these, transposed, put piece i in lane
  // lane_of_piece(i).
  static Int load_bytes(const uint8_t* from) {
    return Int{from[0]} | Int{from[1]} << 8 | Int{from[2]} << 16 | Int{from[3]} << 24;
  }

  // Undoes lane_of_piece. add_neighbours does so for two vectors, and adds pieces 2i and 2i + 1.
  static Int in_order(Int a) { return a; }
  static Int add_neighbours(Int a, Int b) { return a + b; }

  // Eight codes to four pairs of kLevels, in any order that round_to_pairs shares.
  static void decode(Int codes, Int pairs[4]) {
    for (int p = 0; p < 4; p++, codes >>= 8) {
      pairs[p] = pair(kLevels[codes >> 4 & 15], kLevels[codes & 15]);
    }
  }

  // The kCodes of kLanes consecutive weights, from weight `first`, a multiple of kLanes.
  static Float decode_floats(const uint8_t* packed, int64_t first) {
    return kCodes[packed[first / 2] >> (first % 2 ? 0 : 4) & 15];
  }

  // Four int8 to two pairs: bytes 0 and 2, and bytes 1 and 3.
  static void widen_bytes(Int bytes, Int pairs[2]) {
    for (int p = 0; p < 2; p++, bytes >>= 8) pairs[p] = pair(int8_t(bytes), int8_t(bytes >> 16));
  }

  // 32 values, times factor and rounded to nearest even, to 16 pairs.
  static void round_to_pairs(const float* values, float factor, int32_t* pairs) {
    // Beside 1.5 * 2^23 a float's last bit is worth 1, so its low bits are the rounded integer.
    const auto round = [&](int i) { return bit_cast<uint32_t>(values[i] * factor + 0x1.8p23f); };
    for (int p = 0; p < 16; p++) pairs[p] = pair(round(2 * p), round(2 * p + 1));
  }

  // sum += a.low * b.low + a.high * b.high
  static void dot(Int& sum, Int a, Int b) {
    sum += static_cast<int16_t>(a) * static_cast<int16_t>(b) +
           static_cast<int16_t>(a >> 16) * static_cast<int16_t>(b >> 16);
  }

  static Int add(Int a, Int b) { return a + b; }
  static Float to_float(Int a) { return static_cast<int32_t>(a); }
  static Float fma(Float a, Float b, Float c) { return __builtin_fmaf(a, b, c); }
  // A vector of pairs may hold them in any form that broadcast, load, decode and dot share.
  static Int broadcast(int32_t a) { return a; }
  static Float broadcast(float a) { return a; }
  static Int load(const int32_t* from) { return *from; }
  static Float load(const float* from) { return *from; }
  template <class Format>
  static Float widen(Format, const typename Format::Stored* from) {
    return Format::widen(*from);
  }
  static Float pin(Float a) { return a; }  // keeps a loaded value in a register
  static Float look_up(const float table[256], const uint8_t* indices) { return table[*indices]; }
  static void store(float* to, Float a) { *to = a; }

 private:
  static Int pair(uint16_t low, uint16_t high) { return low | Int{high} << 16; }
};

}  // namespace

extern const Kernels kScalar = make_kernels<Scalar>("scalar");

}  // namespace nf4fuse
