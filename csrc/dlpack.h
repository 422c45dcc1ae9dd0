// The parts of DLPack 1.x that we use, a frozen ABI. With them the build needs no torch headers.
#pragma once

#include <cstdint>

namespace nf4fuse::dlpack {

constexpr int32_t kCpu = 1, kPinnedCuda = 3, kPinnedRocm = 11;
constexpr uint8_t kInt = 0, kFloat = 2, kBFloat = 4, kBool = 6;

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

// A tensor class publishes these functions in a capsule.
constexpr const char* kExchangeAttribute = "__dlpack_c_exchange_api__";
constexpr const char* kExchangeCapsule = "dlpack_exchange_api";

struct Exchange {
  uint32_t major, minor;
  const Exchange* older;
  void* unused[3];
  int (*describe)(void* py_object, Tensor* out);  // on failure it sets a Python error
};

}  // namespace nf4fuse::dlpack
