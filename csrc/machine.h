// What an operation runs on.
#pragma once

#include "tensor.h"

namespace nf4fuse {

struct Weight;
struct Segment;
struct Projection;
struct Mixture;
struct Gate;
struct Job;
struct Ranks;
struct Item;
struct Scratch;
struct Rowwise;
struct Attention;
struct AttentionJob;
struct Block;
struct BlockScratch;
struct Span;
struct AttentionBackward;
struct HeadScratch;
struct BackwardJob;
struct LoraJob;
struct Patch;
struct DeltaNet;
struct Recurrence;
struct DeltaScratch;
struct Head;
struct ScreenCopy;
struct ScreenToken;
struct Scoring;
struct Masses;
struct Quantization;

// One instruction set's entry points.
struct Kernels {
  const char* name;
  int row_tokens;  // the most for the row kernel, on a CPU that does without Winograd's form
  // job.h
  void (*convert)(const Job& job, int64_t token, Ranks ranks, float* row);
  void (*compute)(const Job& job, const Item& item, const Scratch& scratch);
  void (*dequantize_row)(const Weight& weight, int64_t row, const Tensor& out);
  void (*finish_heads)(const Projection& projection, const Segment& segment, const Tensor& product,
                       int64_t token, float* scratch);
  // experts.h
  void (*route)(const Mixture& mixture, int64_t token, float* scratch, int32_t* choices,
                float* weights);
  void (*combine)(const Mixture& mixture, int64_t token, const Tensor& results,
                  const float* weights, float* sum, float* buffer);
  void (*apply_gate)(const Gate& gate, const Tensor& products, int64_t token, float* hidden,
                     float* buffer);
  float (*gate_backward)(const Gate& gate, const Tensor& products, int64_t token, float weight,
                         const Tensor& out, float* scratch);
  // rowwise.h
  void (*map_row)(const Rowwise& op, int64_t token, float* values, float* buffer);
  // attention_job.h
  Span (*scan_mask)(const Attention& attention, int64_t mask_row, float* buffer);
  void (*attend_block)(const AttentionJob& job, const Block& block, const BlockScratch& scratch);
  void (*merge_block)(const AttentionJob& job, const Block& block, const BlockScratch& scratch);
  void (*head_backward)(const AttentionJob& job, const AttentionBackward& problem, int64_t batch,
                        int64_t head, const HeadScratch& scratch);
  // backward_job.h
  void (*read_token)(const Tensor& x, int64_t token, float* values);
  void (*write_token)(const Tensor& x, int64_t token, const float* values);
  float (*row_size)(const Weight& weight, int64_t row);
  void (*prepare_gradients)(const BackwardJob& job, int64_t first, int64_t tokens, float* scratch);
  void (*input_gradients)(const BackwardJob& job, const Patch& patch, float* scratch);
  void (*lora_gradient)(const BackwardJob& job, const LoraJob& lora, bool is_down,
                        const Patch& patch, float* scratch);
  void (*store_gradients)(const BackwardJob& job, int64_t t, const Tensor& x_grad,
                          const Tensor& gate_grad, float* scratch);
  void (*prologue_backward)(const Projection& forward, int64_t token, float* grad,
                            const Tensor& x_grad, const Tensor& gate_grad, float* scratch);
  void (*unrotate)(const Projection& forward, int64_t token, const Tensor& grad, const Tensor& out,
                   float* scratch);
  // delta_net.h
  void (*recur_head)(const DeltaNet& op, const Recurrence& sequence, int64_t key_head,
                     const DeltaScratch& scratch);
  void (*recur_head_backward)(const DeltaNet& op, const Recurrence& sequence, int64_t key_head,
                              const Tensor* grads, const DeltaScratch& scratch);
  // screen_job.h
  void (*copy_rows)(const Tensor& weight, const Tensor& bias, const ScreenCopy& copy, int64_t first,
                    float* values);
  void (*round_token)(const Tensor& x, int64_t t, int64_t width, float* values, ScreenToken& token);
  void (*bound_rows)(const ScreenCopy& copy, int64_t first, const ScreenToken* tokens,
                     int64_t count, const Tensor& bounds);
  float (*head_logit)(const Head& head, const float* x, DType dtype, int64_t row);
  // sampler_job.h
  void (*find_peaks)(float* values, int64_t runs, float* peaks);
  float (*bound_noisy)(const float* values, int64_t first, Scoring scoring, float* bounds);
  Masses (*weigh)(const float* values, const float* peaks, int64_t runs, Scoring scoring,
                  float floor, float pivot);
  // quantizer.h
  void (*quantize_blocks)(const Quantization& job, int64_t first, int64_t end);
};

// No field changes a bit of any result.
struct Machine {
  const Kernels* kernels;
  int threads;
  bool winograd;  // trade half of the multiplies for additions (stages/product_tiled.h)
};

}  // namespace nf4fuse
