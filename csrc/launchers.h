// What the bindings call. Plain C++: no CUDA header and no torch header.
#pragma once

#include <cstdint>
#include <string>

namespace fusedformer {

using Stream = std::uintptr_t;  // a cudaStream_t

enum class Dtype : int { kFloat16, kBfloat16, kFloat32 };

// Why the current GPU cannot run these kernels, or "" if it can.
std::string device_problem();

struct CrossEntropyArgs {
  const void* logits;  // [rows, classes], with contiguous rows
  void* grad;          // null, or `logits`, or a tensor with its strides and its address modulo 16
  Dtype dtype;
  int64_t rows;
  int classes;
  int64_t row_stride;
  const int64_t* target;
  const float* class_weight;  // may be null
  const float* upstream;      // each row's gradient; null for ones
  float* losses;
  int64_t ignore_index;
  float smoothing;
  float logit_scale;
  float softcap;  // 0 for none
  float z_loss;
};

void cross_entropy(const CrossEntropyArgs& args, int shared_memory, Stream stream);

// The elements that a block of the optimiser takes at a time.
constexpr int kAdamWChunk = 4096;

// A number that a scheduler may change. On the device, each replay of a CUDA graph reads it anew.
template <class T>
struct Scheduled {
  const T* on_device;  // if null, `value` holds
  T value;
};

struct AdamWSettings {
  Scheduled<float> lr;
  Scheduled<double> beta1, beta2;  // 1 - 0.999f is off by one part in 1e5
  float eps;
  float weight_decay;
  bool maximize;
};

// One row of the table. Its tensors are dense and share one layout. An fp16 parameter's moments are fp32.
struct AdamWTensor {
  void* param;
  const void* grad;
  float* step;
  void* exp_avg;
  void* exp_avg_sq;
  void* max_exp_avg_sq;  // null without AMSGrad
  int64_t size;
  int64_t first_chunk;  // the chunks of all earlier rows
  Dtype dtype;
  AdamWSettings settings;
};

struct AdamWArgs {
  const AdamWTensor* table;
  int tensors;
  int64_t chunks;
  float max_norm;
  float* partial_sums;      // one per block; null for no clipping
  float* norm;              // written when clipping
  const float* grad_scale;  // the gradients' loss scale; may be null
  const float* found_inf;   // if not null or zero, nothing is updated
};

void adamw(const AdamWArgs& args, int blocks, Stream stream);

struct BeamStepArgs {
  const void* logits;  // [sentences, beams, vocabulary], contiguous along the last
  Dtype dtype;
  int64_t sentences;
  int beams;
  int vocabulary;
  int64_t sentence_stride;
  int64_t beam_stride;
  const float* beam_scores;
  const bool* banned;  // may be null
  int k;
  int per_beam;          // min(k, vocabulary)
  uint64_t* shortlists;  // scratch: [sentences, beams, per_beam]
  float* scores;         // the results: [sentences, k]
  int64_t* beam_indices;
  int64_t* tokens;
};

void beam_step(const BeamStepArgs& args, Stream stream);

}  // namespace fusedformer
