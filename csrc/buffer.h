// Scratch memory, and the arithmetic that sizes it. Not for stages/: see stages/numbers.h.
#pragma once

#include <cstdint>
#include <memory>

#include "arena.h"
#include "tensor.h"

namespace nf4fuse {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Uninitialised memory that starts on a cache line. It must end within the call that made it.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : memory_(arena::allocate(count * sizeof(T))) {}
  T* data() const { return static_cast<T*>(memory_.get()); }

 private:
  struct Release {
    void operator()(void* memory) const { arena::release(memory); }
  };
  std::unique_ptr<void, Release> memory_;
};

// An uninitialised [B, T, width] tensor, and its memory.
class Temporary {
  Buffer<char> memory_;

 public:
  Temporary(DType dtype, int64_t B, int64_t T, int64_t width)
      : memory_(B * T * width * size_of(dtype)),
        tensor{memory_.data(), dtype, {B, T, width}, {B ? T * width : 0, width, 1}} {}

  const Tensor tensor;
};

// [B, T, heads x D] as [B, heads, T, D].
inline Tensor by_head(const Tensor& t, int64_t heads) {
  const int64_t D = t.shape[2] / heads;
  return {t.data,
          t.dtype,
          {t.shape[0], heads, t.shape[1], D},
          {t.stride[0], D * t.stride[2], t.stride[1], t.stride[2]}};
}

// Of [B, heads, T, D].
inline Tensor some_tokens(Tensor heads, int64_t first, int64_t count) {
  heads.data = static_cast<char*>(heads.data) + first * heads.stride[2] * size_of(heads.dtype);
  heads.shape[2] = count;
  return heads;
}

}  // namespace nf4fuse
