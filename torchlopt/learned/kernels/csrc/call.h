// The arguments of the kernel. cpu.py mirrors these records; every field is 8 bytes wide.
#pragma once
#include <cstdint>

using Index = std::int64_t;

// Raise it with any change to this file or to helm/csrc/call.h, so that a stale build is refused.
constexpr Index kInterfaceVersion = 9;

enum Storage : Index { kFloat32, kBfloat16, kFloat16, kInt8 };
enum FeatureSet : Index { kMomenta, kAdafactor, kVelo };
// Which of a tensor's two factored axes is its longest.
enum Factoring : Index { kUnfactored, kLongestIsX, kLongestIsY };

// Per particle: the momenta's decays, or those of 3 momenta, 1 second moment and 3 factored ones.
constexpr int kDecays = 7;
// Per tensor and particle: each input's sum of squares; the number of elements; then, for VeLO, the
// sums and the sums of squares of the three momenta and the second moment before this step.
constexpr int kMostInputs = 30, kSummarised = 4, kMoments = kMostInputs + 1 + 2 * kSummarised;

// A contiguous tensor of shape (particles, slices, outer, x, middle, y, inner), where x and y are the
// factored axes. Each slice is normalised by itself. An unfactored tensor lies along y alone.
// The accumulators have one more axis, after slices, for their decays.
struct TensorArguments {
  float *momentum, *rms;
  float *over_x, *over_y;  // Second moments averaged over that axis. Unfactored, over_x is whole.
  Storage param_storage, grad_storage;
  Factoring factoring;
  Index slices, outer, x, middle, y, inner;
  Index whole_x, whole_y;  // The same over all shards.
  Index sums_offset;
  const double* step_sizes;  // lr, then weight_decay.
};

using Task = void (*)(void*);
using RunOnTeam = void (*)(Task, void*, unsigned threads, unsigned flags);

struct Call {
  const TensorArguments* tensors;
  void* const* addresses;  // Of this step's parameters, and then of their gradients.
  Index tensor_count, particles;
  FeatureSet features;
  Index hidden_size, summarise;  // Without summarise, the last eight moments stay 0.
  Index keeps_params;            // If set, the update overwrites the gradient and the parameter is left alone.
  const float* decays;
  const Index* counts;  // Each particle's steps so far.
  double grad_clip, rms_eps, norm_eps;
  float* sums;      // Written by the first pass, read by the second: over x, then over y.
  double* moments;  // Written by the second pass, read by the third.
  RunOnTeam run_on_team;  // PyTorch's GOMP_parallel, or null to start threads of our own.
};

// update = -gain * d * exp(exp_mult * a), where (d, a) are the network's outputs.
struct Networks {
  const float* weights;  // For each layer, the matrix (inputs, outputs) and then the bias.
  Index weights_per_tensor, weights_per_particle;  // Strides; 0 shares one network.
  const float* gains;
  Index gains_per_tensor, gains_per_particle;
  Index hidden_size, hidden_layers;
  double exp_mult;
};

// One step of Celo's controller, which overwrites its state and writes a gain for each tensor.
struct CeloController {
  const float* weights;  // Packed as in Networks: linear_1, linear_2, the LSTM's gates, step_size.
  float *loss_mean, *loss_low, *lstm;
  const double* moments;
  float* gains;
  Index tensor_count, lstm_size, count, bugged_loss_features;
  double num_steps, loss, step_mult;
};
