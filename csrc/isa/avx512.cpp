// AVX-512 with VNNI.
#ifdef __x86_64__
#include "isa/avx512.h"

namespace nf4fuse {

extern const Kernels kAvx512 = make_kernels<Avx512<true>>("avx512");

}  // namespace nf4fuse
#endif
