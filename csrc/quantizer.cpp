#include "quantizer.h"

#include "buffer.h"
#include "parallel.h"

namespace nf4fuse {

void quantize(const Quantization& job, const Machine& machine) {
  constexpr int64_t kItemValues = 1 << 16;
  const int64_t blocks = ceil_div(job.values.shape[0], job.blocksize);
  parallel_chunks(
      blocks, kItemValues / job.blocksize, machine.threads,
      [&](int64_t first, int64_t end) { machine.kernels->quantize_blocks(job, first, end); });
}

}  // namespace nf4fuse
