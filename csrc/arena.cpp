#include "arena.h"

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

namespace nf4fuse::arena {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr size_t kCapacity = 0;  // it sees an overrun only of what the heap gave
#else
constexpr size_t kCapacity = 4 << 20;  // a step that needs more takes too long to notice the heap
#endif
constexpr size_t kLine = 64;

// It lies just before its memory.
struct Header {
  void* from_heap;  // or null, on the stack
  Header* below;
  size_t start;  // the stack's height before it
  bool is_released;
};

struct Stack {
  std::unique_ptr<char[]> memory{new (std::nothrow) char[kCapacity]};
  size_t height = 0;
  Header* top = nullptr;
};

thread_local Stack own_stack;

// Memory of `bytes` from `start` on needs this much more, for its header and its alignment.
constexpr size_t kOverhead = sizeof(Header) + kLine;

Header* header_after(void* start) {
  const uintptr_t memory = (reinterpret_cast<uintptr_t>(start) + kOverhead - 1) / kLine * kLine;
  return reinterpret_cast<Header*>(memory) - 1;
}

}  // namespace

void* allocate(size_t bytes) {
  if (bytes > PTRDIFF_MAX) throw std::bad_alloc();
  Stack& stack = own_stack;
  if (stack.memory && stack.height + kOverhead + bytes <= kCapacity) {
    char* base = stack.memory.get();
    stack.top =
        new (header_after(base + stack.height)) Header{nullptr, stack.top, stack.height, false};
    stack.height = reinterpret_cast<char*>(stack.top + 1) + bytes - base;
    return stack.top + 1;
  }
  void* start = std::malloc(kOverhead + bytes);
  if (!start) throw std::bad_alloc();
  return new (header_after(start)) Header{start, nullptr, 0, false} + 1;
}

void release(void* memory) noexcept {
  Header* header = static_cast<Header*>(memory) - 1;
  if (header->from_heap) return std::free(header->from_heap);
  header->is_released = true;
  for (Stack& stack = own_stack; stack.top && stack.top->is_released;) {
    stack.height = stack.top->start;
    stack.top = stack.top->below;
  }
}

}  // namespace nf4fuse::arena
