// The head of DLPack's DLManagedTensor, a frozen ABI. Tensors reach us in this form, so that the
// build needs no torch headers and the binding can still check every shape and dtype.
#pragma once

#include <cstdint>

namespace nf4fuse::dlpack {

constexpr const char* kCapsuleName = "dltensor";
constexpr int32_t kCpu = 1, kPinnedCuda = 3, kPinnedRocm = 11;
constexpr uint8_t kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6;

struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;  // in elements; null means contiguous
  uint64_t byte_offset;
};

}  // namespace nf4fuse::dlpack
