// Reads a Weight: its 16 values, its scales, and whole runs of it as floats.
#pragma once

#include "stages/numbers.h"

namespace nf4fuse {
namespace {

constexpr float kCodes[16] = {
    -1.0f,
    -0.6961928009986877f,
    -0.5250730514526367f,
    -0.39491748809814453f,
    -0.28444138169288635f,
    -0.18477343022823334f,
    -0.09105003625154495f,
    0.0f,
    0.07958029955625534f,
    0.16093020141124725f,
    0.24611230194568634f,
    0.33791524171829224f,
    0.44070982933044434f,
    0.5626170039176941f,
    0.7229568362236023f,
    1.0f,
};

// The same values in units of 1 / kLevelsPerUnit. That unit was searched so that the rounding
// errors cancel: with 8191, inputs of one sign (after a ReLU) add them up to 6e-4 at K = 28,672.
constexpr float kLevelsPerUnit = 8037.285f;
constexpr int kTopLevel = 8037;
alignas(32) constexpr int16_t kLevels[16] = {-8037, -5596, -4220, -3174, -2286, -1485, -732, 0,
                                             640,   1293,  1978,  2716,  3542,  4522,  5811, 8037};

// One byte of each of kLevels, repeated to fill a vector: a table for a byte shuffle.
template <int Size>
constexpr auto level_bytes(int shift) {
  struct {
    uint8_t bytes[Size];
  } table{};
  for (int i = 0; i < Size; i++) table.bytes[i] = static_cast<uint16_t>(kLevels[i % 16]) >> shift;
  return table;
}

NF4FUSE_INLINE float block_scale(const Weight& w, int64_t block) {
  if (!w.scale_codes) return w.absmax[block];
  return w.scale_table[w.scale_codes[block]] * w.absmax[block >> 8] + *w.scale_offset;
}

// The scales of `count` chunks, counted over the flat weight from chunk `first`: in place where
// the checkpoint holds just that, and otherwise written to `buffer`.
template <class Isa, int Chunk>
NF4FUSE_INLINE const float* chunk_scales(const Weight& w, int64_t first, int64_t count,
                                         float* __restrict buffer) {
  const int shift = w.block_shift - __builtin_ctz(Chunk);
  if (shift > 0) {
    for (int64_t i = 0; i < count; i++) buffer[i] = block_scale(w, (first + i) >> shift);
    return buffer;
  }
  if (!w.scale_codes) return w.absmax + first;

  int64_t i = 0;
  while (i < count) {
    const int64_t block = first + i;
    const int64_t end = least(count, i + 256 - block % 256);
    const float group = w.absmax[block / 256], offset = *w.scale_offset;
    for (; i + Isa::kLanes <= end; i += Isa::kLanes) {
      Isa::store(buffer + i,
                 Isa::look_up(w.scale_table, w.scale_codes + first + i) * group + offset);
    }
    for (; i < end; i++) buffer[i] = block_scale(w, first + i);
  }
  return buffer;
}

// Four columns of a float matrix with `rows` rows: lane l of columns[j] is from[l * stride + j].
template <class Isa>
NF4FUSE_INLINE void load_columns(const float* from, int64_t stride, int rows,
                                 typename Isa::Float columns[4]) {
  typename Isa::Int r[4];
  const auto* bytes = reinterpret_cast<const uint8_t*>(from);
  NF4FUSE_UNROLL for (int j = 0; j < 4; j++) r[j] = Isa::load_rows(bytes, 4 * stride, j, rows);
  Isa::transpose(r);
  NF4FUSE_UNROLL for (int j = 0; j < 4; j++) columns[j] = bit_cast<typename Isa::Float>(r[j]);
}

// Writes the scales of up to kLanes rows as [chunk][row], kItemRows apart, from chunk `first` on.
template <class Isa>
void transpose_scales(const float* scales, int rows, int64_t first, int64_t chunks, float* out) {
  if (chunks < 4 || rows < Isa::kLanes) {
    for (int64_t c = first; c < chunks; c++) {
      for (int r = 0; r < Isa::kLanes; r++) {
        out[c * kItemRows + r] = scales[least(r, rows - 1) * chunks + c];
      }
    }
    return;
  }
  for (; first < chunks; first += 4) {
    const int64_t c = least(first, chunks - 4);
    typename Isa::Float columns[4];
    load_columns<Isa>(scales + c, chunks, Isa::kLanes, columns);
    NF4FUSE_UNROLL for (int j = 0; j < 4; j++) Isa::store(out + (c + j) * kItemRows, columns[j]);
  }
}

// Asks for the stored scale of the weight at flat position `index`.
NF4FUSE_INLINE void prefetch_scale(const Weight& w, int64_t index) {
  const int64_t block = index >> w.block_shift;
  w.scale_codes ? prefetch(w.scale_codes, block) : prefetch(w.absmax, block * 4);
}

// A kernel fetches ahead of the rows that it multiplies. So only where a thread starts, or jumps,
// has nothing been asked for yet. There it asks for all at once, and waits for memory only once.
void prefetch_after_jump(const Weight& w, int64_t row, int64_t rows) {
  static thread_local const uint8_t* expected;
  const int64_t first = row * w.columns, count = rows * w.columns;
  if (w.packed + first / 2 != expected) {
    const int64_t most = least<int64_t>(count, 24576);  // more would only wait in a queue
    for (int64_t at = 0; at < 2 * most; at += 1024) prefetch_scale(w, first + at);
    for (int64_t at = 0; at < most; at += 128) prefetch(w.packed, (first + at) / 2);
  }
  expected = w.packed + (first + count) / 2;
}

// The exact values of `count` weights, from flat position `first`.
void decode_run(const Weight& w, int64_t first, int64_t count, float* __restrict values) {
  const int64_t last = first + count;
  for (int64_t i = first; i < last;) {
    const int64_t block = i >> w.block_shift;
    const int64_t end = least(last, (block + 1) << w.block_shift);
    const float scale = block_scale(w, block);
    float scaled[16];
    for (int code = 0; code < 16; code++) scaled[code] = kCodes[code] * scale;
    if (i % 2) *values++ = scaled[w.packed[i++ / 2] & 15];
    for (const uint8_t* byte = w.packed + i / 2; i + 2 <= end; i += 2, byte++) {
      *values++ = scaled[*byte >> 4];
      *values++ = scaled[*byte & 15];
    }
    if (i < end) *values++ = scaled[w.packed[i++ / 2] >> 4];
  }
}

void dequantize_row(const Weight& w, int64_t row, const Tensor& out) {
  constexpr int64_t kRun = 1024;
  float values[kRun];
  for (int64_t k = 0; k < w.columns; k += kRun) {
    const int64_t count = least(kRun, w.columns - k);
    decode_run(w, row * w.columns + k, count, values);
    write(out, row * out.stride[0] + k * out.stride[1], out.stride[1], count, values);
  }
}

}  // namespace
}  // namespace nf4fuse
