// The product of two small float matrices, for attention and for LoRAs.
//
// A lane holds one output, which sums its terms in ascending order. No sum runs across a vector,
// so the bits do not depend on the vectors' width.
#pragma once

#include "stages/numbers.h"

namespace nf4fuse {
namespace {

constexpr int kTileVectors = 4;

// The right operand: row i of it is some vectors at data + i * stride.
template <class Format>
struct Strip {
  const typename Format::Stored* data;
  int64_t stride;
};

// Memory to ask for while multiplying: a row of the strip at each step. It need not exist.
struct Ahead {
  const void* next;
  int64_t stride;  // in bytes
};

// c[r] = the sum of a[r][i] * b[i], for i in [first, end).
struct Product {
  const float* a;
  int64_t a_stride;
  float* c;
  int64_t c_stride;
  int64_t first, end;
  int64_t a_step = 1;  // from a[r][i] to a[r][i + 1]
  bool adds = false;   // the sum starts from c, and not from 0
};

// Inlined, it shares the registers with its caller's loops, and loses a quarter of its speed.
template <class Isa, int Rows, int Vectors, class Format>
__attribute__((noinline)) void multiply_registers(const Product& p, Strip<Format> b, Ahead ahead) {
  using Float = typename Isa::Float;
  constexpr int kBytes = Vectors * Isa::kLanes * sizeof(*b.data);
  Float sums[Rows][Vectors] = {};
  if (p.adds) {
    NF4FUSE_UNROLL for (int r = 0; r < Rows; r++) {
      NF4FUSE_UNROLL for (int v = 0; v < Vectors; v++) {
        sums[r][v] = Isa::load(p.c + r * p.c_stride + v * Isa::kLanes);
      }
    }
  }
  const int64_t a_step = p.a_step;
  const float* a = p.a + p.first * a_step;
  const auto* from = b.data + p.first * b.stride;
  const auto step = [&] {
    Float factors[Rows];
    NF4FUSE_UNROLL for (int r = 0; r < Rows; r++) factors[r] = Isa::broadcast(a[r * p.a_stride]);
    NF4FUSE_UNROLL for (int v = 0; v < Vectors; v++) {
      const Float values = Isa::pin(Isa::widen(Format{}, from + v * Isa::kLanes));
      NF4FUSE_UNROLL for (int r = 0; r < Rows; r++) {
        sums[r][v] = Isa::fma(factors[r], values, sums[r][v]);
      }
    }
    a += a_step;
    from += b.stride;
  };
  if (ahead.next) {
    for (int64_t i = p.first; i < p.end; i++) {
      NF4FUSE_UNROLL for (int at = 0; at < kBytes; at += 64) {
        prefetch(ahead.next, i * ahead.stride + at);
      }
      step();
    }
  } else {
    _Pragma("GCC unroll 2") for (int64_t i = p.first; i < p.end; i++) step();
  }
  float* const c = p.c;
  const int64_t c_stride = p.c_stride;
  NF4FUSE_UNROLL for (int r = 0; r < Rows; r++) {
    NF4FUSE_UNROLL for (int v = 0; v < Vectors; v++) {
      Isa::store(c + r * c_stride + v * Isa::kLanes, sums[r][v]);
    }
  }
}

// At most Isa::kFloatRows rows, and kTileVectors vectors of columns.
template <class Isa, int Rows = Isa::kFloatRows, int Vectors = kTileVectors, class Format>
NF4FUSE_INLINE void multiply(const Product& p, Strip<Format> b, int rows, int columns,
                             Ahead ahead) {
  if constexpr (Rows > 1 && Vectors == kTileVectors) {
    if (rows < Rows) return multiply<Isa, Rows - 1>(p, b, rows, columns, ahead);
  }
  if constexpr (Vectors > 1) {
    if (columns <= (Vectors - 1) * Isa::kLanes)
      return multiply<Isa, Rows, Vectors - 1>(p, b, rows, columns, ahead);
  }
  multiply_registers<Isa, Rows, Vectors>(p, b, ahead);
}

// Any count of rows and columns. The rows of b and c have room for whole vectors.
template <class Isa>
void multiply_all(const Product& whole, Strip<Float32> b, int64_t rows, int64_t columns) {
  constexpr int64_t kStrip = kTileVectors * Isa::kLanes;
  constexpr int64_t kDepth = 128;  // so that a strip of b stays in L1 for all rows
  const int64_t steps = (rows + Isa::kFloatRows - 1) / Isa::kFloatRows;
  const int64_t step = steps ? (rows + steps - 1) / steps : 1;
  Product p = whole;
  for (int64_t column = 0; column < columns; column += kStrip) {
    const Strip<Float32> strip{b.data + column, b.stride};
    p.first = whole.first;
    do {
      p.end = least(whole.end, p.first + kDepth);
      p.adds = whole.adds || p.first > whole.first;
      for (int64_t r = 0; r < rows; r += step) {
        p.a = whole.a + r * whole.a_stride;
        p.c = whole.c + r * whole.c_stride + column;
        multiply<Isa>(p, strip, least(step, rows - r), least(kStrip, columns - column), {});
      }
      p.first = p.end;
    } while (p.first < whole.end);
  }
}

}  // namespace
}  // namespace nf4fuse
