// Which of the compiled instruction sets this CPU can run.
#pragma once

#include <vector>

#include "machine.h"

namespace nf4fuse {

// One definition in each file of isa/.
extern const Kernels kScalar, kAvx2, kAvx512, kNeon;

// Best first.
const std::vector<const Kernels*>& supported_kernels();

// Whether this CPU can add vectors on pipes that cannot multiply them.
bool has_spare_adders();

}  // namespace nf4fuse
