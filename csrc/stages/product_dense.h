// The product with a float weight, read in its stored dtype. All arithmetic is in float32.
//
// Column k joins partial sum k % kClasses, and `fold` adds those. So here too a row's bits depend
// on neither the instruction set nor the other tokens.
#pragma once

#include "stages/numbers.h"

namespace nf4fuse {
namespace {

// `rows` repeats its last where there are fewer.
template <class Isa, class Format, int Tokens, int Rows>
NF4FUSE_INLINE void multiply_dense(Format format, const typename Format::Stored* (&rows)[Rows],
                                   const float* x, int64_t K, bool is_cold, float* out,
                                   int64_t out_stride) {
  constexpr int kLanes = Isa::kLanes, kVectors = kClasses / kLanes, kSize = sizeof(**rows);
  const int64_t whole = K - K % kClasses, ahead = greatest<int64_t>(4096, Rows * K * kSize);
  typename Isa::Float sums[Tokens][Rows][kVectors] = {};
  for (int64_t k = 0; k < whole; k += kClasses) {
    NF4FUSE_UNROLL for (int at = 0; at < Rows * kClasses * kSize; at += 64) {
      if (is_cold) prefetch(rows[0] + Rows * k, ahead + at);  // those that follow, as one stream
    }
    NF4FUSE_UNROLL for (int v = 0; v < kVectors; v++) {
      typename Isa::Float w[Rows];
      NF4FUSE_UNROLL for (int r = 0; r < Rows; r++) {
        w[r] = Isa::pin(Isa::widen(format, rows[r] + k + v * kLanes));
      }
      NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
        const auto input = Isa::pin(Isa::load(x + t * K + k + v * kLanes));
        NF4FUSE_UNROLL for (int r = 0; r < Rows; r++) {
          sums[t][r][v] = Isa::fma(w[r], input, sums[t][r][v]);
        }
      }
    }
  }
  NF4FUSE_UNROLL for (int t = 0; t < Tokens; t++) {
    NF4FUSE_UNROLL for (int r = 0; r < Rows; r++) {
      alignas(64) float classes[kClasses];
      NF4FUSE_UNROLL for (int v = 0; v < kVectors; v++) {
        Isa::store(classes + v * kLanes, sums[t][r][v]);
      }
      out[t * out_stride + r] = fold(classes, [](auto a, auto b) { return a + b; });
    }
  }
  for (int64_t k = whole; k < K; k++) {
    for (int t = 0; t < Tokens; t++) {
      for (int r = 0; r < Rows; r++) {
        out[t * out_stride + r] += format.widen(rows[r][k]) * x[t * K + k];
      }
    }
  }
}

// Some tokens, which stay in L1, by all of the item's rows.
template <class Isa, class Format, int Tokens = Isa::kFloatRows>
void multiply_tokens(const Job& job, const Item& item, int64_t token, const Scratch& scratch) {
  if constexpr (Tokens > 1) {
    if (item.tokens - token < Tokens) {
      return multiply_tokens<Isa, Format, Tokens - 1>(job, item, token, scratch);
    }
  }
  const Tensor& weight = item.segment->weight.dense;
  const int64_t stride = weight.stride[0];
  const auto* rows = static_cast<const typename Format::Stored*>(weight.data);
  rows += item.first_row * stride;
  const float* x = job.floats + (item.first_token + token) * job.K;
  // More rows would slow few tokens down, and only one vector of classes leaves registers for them.
  constexpr int kRows = Tokens > 2 && Isa::kLanes == kClasses ? 4 : 2;
  for (int64_t r = 0; r < item.rows; r += kRows) {
    const typename Format::Stored* tile[kRows];
    for (int i = 0; i < kRows; i++) tile[i] = rows + least(r + i, item.rows - 1) * stride;
    multiply_dense<Isa, Format, Tokens>(Format{}, tile, x, job.K, token == 0,
                                        scratch.tile + token * scratch.tile_stride + r,
                                        scratch.tile_stride);
  }
}

template <class Isa>
void product_dense(const Job& job, const Item& item, const Scratch& scratch) {
  with_format(item.segment->weight.dense.dtype, [&](auto format) {
    for (int64_t token = 0; token < item.tokens; token += Isa::kFloatRows) {
      multiply_tokens<Isa, decltype(format)>(job, item, token, scratch);
    }
  });
}

}  // namespace
}  // namespace nf4fuse
