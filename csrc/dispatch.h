// Which of the compiled instruction sets this CPU can run.
#pragma once

#include <vector>

#include "machine.h"

namespace nf4fuse {

// One definition in each .cpp file of isa/.
extern const Kernels kScalar, kAvx2, kAvx512Bw, kAvx512, kNeon;

// Best first.
const std::vector<const Kernels*>& supported_kernels();

// Whether this CPU's best kernels are faster with additions in place of half their multiplies.
bool prefers_winograd();

}  // namespace nf4fuse
