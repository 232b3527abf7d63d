// The arguments of Helm's step. rules/helm/cpu.py mirrors these records; every field is 8 bytes wide.
#pragma once
#include "call.h"

// The state of a contiguous tensor of shape (particles, rows, columns), as rules/helm/shapes.py lays it out.
struct HelmTensor {
  float *history, *factors, *signals;
  Storage param_storage, grad_storage;
  Index rows, columns;
  const double* step_size;  // Its group's lr and weight_decay.
};

// How the calls of both of Helm's designs begin.
template <class Record>
struct SteeredCall {
  const Record* tensors;
  void* const* addresses;  // Of all the parameters, then of all the gradients. Only these change between steps.
  const float* weights;    // For each particle: hidden/w, hidden/b, output/w, skip/w, output/b.
  Index* counts;
  Index tensor_count, particles, hidden_size;
  Index only_if_finite;  // Change nothing unless every gradient's sum of squares is finite.
  RunOnTeam run_on_team;
};

struct HelmCall : SteeredCall<HelmTensor> {
  const float* num_steps;
};
