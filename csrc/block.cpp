#include "block.h"

#include "buffer.h"

namespace nf4fuse {
namespace {

// Gives a [B, heads, T, D] tensor memory, with a token's heads side by side.
class Placed {
 public:
  explicit Placed(Tensor& t)
      : tensor_(t), memory_(t.shape[0] * t.shape[1] * t.shape[2] * t.shape[3] * size_of(t.dtype)) {
    const int64_t D = t.shape[3], width = t.shape[1] * D;
    t = {memory_.data(),
         t.dtype,
         {t.shape[0], t.shape[1], t.shape[2], D},
         {t.shape[2] * width, D, width, 1}};
  }

  // As [B, T, heads x D].
  Tensor by_token() const {
    const Tensor& t = tensor_;
    return {t.data, t.dtype, {t.shape[0], t.shape[2], t.stride[2]}, {t.stride[0], t.stride[2], 1}};
  }

 private:
  const Tensor& tensor_;
  Buffer<char> memory_;
};

}  // namespace

void run_block(DecoderBlock b, const Machine& machine) {
  const Placed h(b.out.segments[0].out);
  {
    const Placed q(b.qkv.segments[0].out), heads(b.attention.out);
    project(b.qkv, machine);
    b.attention.q = b.qkv.segments[0].out;
    attend(b.attention, machine);
    b.out.x = heads.by_token();
    b.out.segments[0].addend = b.qkv.x;
    project(b.out, machine);
  }
  const Placed gate(b.gate_up.segments[0].out), up(b.gate_up.segments[1].out);
  b.gate_up.x = b.down.segments[0].addend = h.by_token();
  project(b.gate_up, machine);
  b.down.gate = gate.by_token();
  b.down.x = up.by_token();
  project(b.down, machine);
}

}  // namespace nf4fuse
