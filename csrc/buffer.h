// Scratch memory, and the arithmetic that sizes it. Not for stages/: see stages/numbers.h.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

namespace nf4fuse {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Uninitialised memory that starts on a cache line.
template <class T>
class Buffer {
 public:
  // AddressSanitizer's throwing `new` would end the process.
  explicit Buffer(int64_t count) : storage_(new (std::nothrow) T[count + 64 / sizeof(T)]) {
    if (!storage_) throw std::bad_alloc();
  }
  T* data() const {
    return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(storage_.get()) + 63) / 64 * 64);
  }

 private:
  std::unique_ptr<T[]> storage_;
};

}  // namespace nf4fuse
