// How every operation of the CPU back end is given its data.
#pragma once

#include <cstdint>

namespace nf4fuse {

enum class DType { kFloat32, kBFloat16, kFloat16, kBool, kInt32 };  // kBool is for a mask

// Static, as each instruction set must have its own copy (stages/numbers.h).
static constexpr int size_of(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kInt32 ? 4 : dtype == DType::kBool ? 1 : 2;
}

// A strided view. Strides count elements; data is null where an optional tensor is absent.
struct Tensor {
  void* data;
  DType dtype;
  int64_t shape[4];
  int64_t stride[4];
};

}  // namespace nf4fuse
