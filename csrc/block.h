// A Llama-like decoder block, as five calls of the projection and attention:
//   h = x + out(attention(qkv(norm(x))));  y = h + down(silu(gate(norm(h))) * up(norm(h)))
//
// Pointers and sizes, already checked by the caller.
#pragma once

#include "attention.h"
#include "projection.h"

namespace nf4fuse {

// What lies between the steps is in the block's own memory. Those tensors come with their shapes
// only, and `run_block` places them.
struct DecoderBlock {
  Projection qkv;  // k and v go to the cache, which the attention's k and v take in
  Attention attention;
  Projection out, gate_up, down;  // down's output is y
};

void run_block(DecoderBlock block, const Machine& machine);

}  // namespace nf4fuse
