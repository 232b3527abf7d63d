// The arguments of Helm's step. cpu.py mirrors these records; every field of the first two is 8 bytes wide.
#pragma once
#include "../../kernels/csrc/call.h"

namespace helm {

enum Kind : Index { kVector, kTable, kTall, kMatrix };

// The state of a contiguous tensor of shape (particles, matrices, rows, columns), as geometry.py lays it out.
// What its kind does not keep is null.
struct TensorRecord {
  void* momentum;
  float *momentum_scales, *trace, *row_squares, *left, *right;
  Storage param_storage, grad_storage, momentum_storage;
  Kind kind;
  Index matrices, rows, columns, block, left_width, right_width, sample, bands;
  const double* step_size;  // Its group's lr and weight_decay.
  // These change between steps. If rows are listed, the gradient is that of those rows alone, and a table's.
  const void* listed_grad;
  const Index* listed_rows;
  Index listed_count;  // Below 0 for a dense gradient.
};

struct Instruction;

struct Call {
  const TensorRecord* tensors;
  void* const* addresses;  // Of all the parameters, then of all the gradients. They change between steps.
  const Instruction *steer, *after_step;
  float* const* rows;  // For each particle and tensor, its row in each of the tables of steering.py.
  const float* weights;
  Index* counts;
  Index steer_length, after_step_length, table_count, weight_count;
  Index tensor_count, particles;
  Index only_if_finite;  // Change nothing unless every gradient is finite.
  RunOnTeam run_on_team;
};

// The first tables.
enum Table { kSums, kControls, kDescent };

// As in records.py, as are the sums, of which there are these many.
constexpr int kSumCount = 6;
struct Controls {
  float is_finite, is_table, scale, step, momentum_rate, lookahead, decay, cautious_decay, table_decay;
  float moments_rate, factors_rate, refreshes_roots, damping, weight, inverse_total_weight;
};

}  // namespace helm
