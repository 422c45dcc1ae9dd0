#include "dispatch.h"

#ifdef __x86_64__
#include <cpuid.h>

// Clang's __builtin_cpu_supports knows it only from version 19.
static bool has_f16c() {
  unsigned a, b, c, d;
  return __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
}
#endif

namespace nf4fuse {

const std::vector<const Kernels*>& supported_kernels() {
  static const std::vector<const Kernels*> supported = [] {
    std::vector<const Kernels*> found;
#ifdef __x86_64__
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (avx2 && avx512 && __builtin_cpu_supports("avx512vnni")) found.push_back(&kAvx512);
    if (avx2 && avx512) found.push_back(&kAvx512Bw);
    if (avx2) found.push_back(&kAvx2);
#elif defined(__aarch64__)
    found.push_back(&kNeon);
#endif
    found.push_back(&kScalar);
    return found;
  }();
  return supported;
}

bool prefers_winograd() {
#ifdef __x86_64__
  // Zen has four vector pipes, of which one or two multiply. On Intel most ports do both jobs, and
  // the form loses a tenth with AVX2. With Skylake's 512-bit multiplies it gains as much.
  return __builtin_cpu_is("amd") || supported_kernels().front() == &kAvx512Bw;
#else
  return false;
#endif
}

}  // namespace nf4fuse
