// Memory for the length of a call. Each thread has a stack of it, so a step of decode asks the heap
// for nothing, and every op finds its scratch memory where the last one left it in the cache.
#pragma once

#include <cstddef>
#include <list>
#include <vector>

namespace nf4fuse {
namespace arena {

// Memory that starts on a cache line. What the stack has no room for comes from the heap.
// Throws std::bad_alloc.
void* allocate(size_t bytes);

// In any order, but on the thread that allocated it.
void release(void* memory) noexcept;

}  // namespace arena

template <class T>
struct ArenaAllocator {
  using value_type = T;
  ArenaAllocator() = default;
  template <class Other>
  ArenaAllocator(const ArenaAllocator<Other>&) {}
  T* allocate(size_t count) { return static_cast<T*>(arena::allocate(count * sizeof(T))); }
  void deallocate(T* memory, size_t) { arena::release(memory); }
  bool operator==(const ArenaAllocator&) const { return true; }
  bool operator!=(const ArenaAllocator&) const { return false; }
};

// Containers that end within the call.
template <class T>
using Vector = std::vector<T, ArenaAllocator<T>>;
template <class T>
using List = std::list<T, ArenaAllocator<T>>;

}  // namespace nf4fuse
