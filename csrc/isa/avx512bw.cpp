// AVX-512 without VNNI, as on Intel's Skylake servers.
#ifdef __x86_64__
#include "isa/avx512.h"

namespace nf4fuse {

extern const Kernels kAvx512Bw = make_kernels<Avx512<false>>("avx512bw");

}  // namespace nf4fuse
#endif
