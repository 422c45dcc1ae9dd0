// Lays keys and values out as the right operands of product_floats.h.
#pragma once

#include "attention_job.h"
#include "stages/product_floats.h"

namespace nf4fuse {
namespace {

// Some consecutive keys or values of one kv head.
struct Rows {
  const Tensor& tensor;
  int64_t offset;  // of the first
  int count;

  template <class Format>
  const typename Format::Stored* data() const {
    return static_cast<const typename Format::Stored*>(tensor.data) + offset;
  }
};

// Writes `columns` floats of each row, from column `first`, and zeros up to a whole vector.
template <class Isa>
void widen_rows(const Rows& rows, int64_t first, int64_t columns, float* to, int64_t to_stride) {
  const int64_t across = rows.tensor.stride[3], down = rows.tensor.stride[2];
  const int64_t whole = across == 1 ? columns / Isa::kLanes * Isa::kLanes : 0;
  with_format(rows.tensor.dtype, [&](auto format) {
    const auto* from = rows.data<decltype(format)>() + first * across;
    for (int r = rows.count; r > 0; r--, from += down, to += to_stride) {
      int64_t i = 0;
      for (; i < whole; i += Isa::kLanes) Isa::store(to + i, Isa::widen(format, from + i));
      for (; i < columns; i++) to[i] = format.widen(from[i * across]);
      for (; i % Isa::kLanes; i++) to[i] = 0;
    }
  });
}

// Up to kLanes rows of `words` 32-bit words become a vector a word, or two if it holds bfloat16.
template <class Isa, bool Pairs>
NF4FUSE_INLINE void transpose_words(const void* from, int64_t stride, int rows, int64_t words,
                                    float* to, const char*& ahead) {
  constexpr int kStrip = kTileVectors * Isa::kLanes;
  using Float = typename Isa::Float;
  const auto* bytes = static_cast<const uint8_t*>(from);
  for (int64_t word = 0; word < words; word += 4, bytes += 16) {
    typename Isa::Int r[4];
    NF4FUSE_UNROLL for (int j = 0; j < 4; j++) r[j] = Isa::load_rows(bytes, stride, j, rows);
    if (ahead) {
      for (int at = 0; at < 16 * Isa::kLanes; at += 64) prefetch(ahead, at);
      ahead += 16 * Isa::kLanes;
    }
    Isa::transpose(r);
    NF4FUSE_UNROLL for (int j = 0; j < 4; j++, to += Pairs ? 2 * kStrip : kStrip) {
      if (Pairs) Isa::store(to, bit_cast<Float>(r[j] << 16));
      Isa::store(to + Pairs * kStrip, bit_cast<Float>(Pairs ? r[j] >> 16 << 16 : r[j]));
    }
  }
}

// Fills `strip`, [D][kTileVectors * kLanes], with up to that many keys: one in each lane. `staged`
// has room for 16 keys. Meanwhile it asks for as many bytes from `ahead` on, unless that is null.
template <class Isa>
void transpose_keys(const Rows& keys, int64_t width, float* strip, float* staged,
                    const char* ahead) {
  const Tensor& k = keys.tensor;
  const int64_t D = k.shape[3], stride = k.stride[2];
  const bool in_place = k.stride[3] == 1 && D % 8 == 0;
  for (int first = 0; first < keys.count; first += Isa::kLanes) {
    const Rows rows{k, keys.offset + first * stride, least(Isa::kLanes, keys.count - first)};
    float* to = strip + first;
    if (in_place && k.dtype == DType::kFloat32) {
      transpose_words<Isa, false>(rows.data<Float32>(), 4 * stride, rows.count, D, to, ahead);
    } else if (in_place && k.dtype == DType::kBFloat16) {
      transpose_words<Isa, true>(rows.data<BFloat16>(), 2 * stride, rows.count, D / 2, to, ahead);
    } else {
      widen_rows<Isa>(rows, 0, D, staged, width);
      transpose_words<Isa, false>(staged, 4 * width, rows.count, D, to, ahead);
    }
  }
}

}  // namespace
}  // namespace nf4fuse
