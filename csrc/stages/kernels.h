// Joins the stages into one instruction set's Kernels. isa/scalar.cpp documents the traits.
#pragma once

#include "stages/attention_backward.h"
#include "stages/attention_block.h"
#include "stages/delta_backward.h"
#include "stages/epilogue.h"
#include "stages/gate.h"
#include "stages/map_row.h"
#include "stages/product_dense.h"
#include "stages/product_ragged.h"
#include "stages/product_row.h"
#include "stages/product_tiled.h"
#include "stages/projection_backward.h"
#include "stages/prologue.h"
#include "stages/quantizing.h"
#include "stages/routing.h"
#include "stages/row_backward.h"
#include "stages/sampling.h"
#include "stages/screen_bounds.h"

namespace nf4fuse {
namespace {

template <class Isa, int Chunk>
void product(const Job& job, const Item& item, const Scratch& scratch) {
  switch (job.method) {
    case Method::kRow:
      return product_row<Isa, Chunk>(job, item, scratch);
    case Method::kTiled:
      return product_tiled<Isa, Chunk, false>(job, item, scratch);
    case Method::kWinograd:
      return product_tiled<Isa, Chunk, Isa::kHasWinograd>(job, item, scratch);
    case Method::kRagged:
      return product_ragged(job, item, scratch);
    case Method::kDense:
      return product_dense<Isa>(job, item, scratch);
  }
}

template <class Isa>
void compute(const Job& job, const Item& item, const Scratch& scratch) {
  if (!job.in_floats) prefetch_after_jump(item.segment->weight, item.first_row, item.rows);
  prefetch_ups(item);
  (job.chunk == 64 ? product<Isa, 64> : product<Isa, 32>)(job, item, scratch);
  finish<Isa>(job, item, scratch);
}

template <class Isa>
constexpr Kernels make_kernels(const char* name) {
  return {name,
          Isa::kMostRowTokens,
          convert<Isa>,
          compute<Isa>,
          dequantize_row,
          finish_heads,
          route<Isa>,
          combine,
          apply_gate<Isa>,
          gate_backward<Isa>,
          map_row<Isa>,
          scan_mask,
          attend_block<Isa>,
          merge_block<Isa>,
          head_backward<Isa>,
          read_token,
          write_token,
          row_size,
          prepare_gradients<Isa>,
          input_gradients<Isa>,
          lora_gradient<Isa>,
          store_gradients<Isa>,
          prologue_backward<Isa>,
          unrotate,
          recur_head<Isa>,
          recur_head_backward<Isa>,
          copy_rows<Isa>,
          round_token,
          bound_rows<Isa>,
          head_logit<Isa>,
          find_peaks,
          bound_noisy,
          weigh<Isa>,
          quantize_blocks};
}

}  // namespace
}  // namespace nf4fuse
