// Celo's controller, as in velo.py. In torch its 80 tiny operations cost more than a small model's three passes.
#pragma once
#include <algorithm>
#include <vector>

#include "simd.h"

constexpr int kCourse = 18, kScales = 10;

// Gives x @ matrix + bias, and moves `weights` past the matrix and the bias.
inline std::vector<float> dense(const float*& weights, const float* x, Index inputs, Index outputs) {
  std::vector<float> sums(weights + inputs * outputs, weights + (inputs + 1) * outputs);
  for (Index i = 0; i < inputs; ++i) {
    for_vectors(outputs, [&](Index at, int count) INLINED {
      store(&sums[at], load(&sums[at], count) + x[i] * load(weights + i * outputs + at, count), count);
    });
  }
  weights += (inputs + 1) * outputs;
  return sums;
}

// Nine features of progress and nine of the loss. Steps the loss's averages.
inline void read_course(const CeloController& c, float* course) {
  constexpr double kMilestones[] = {0.03, 0.1, 0.2, 0.4, 0.6, 0.8, 0.9, 1.0, 1.1};
  const double longest = c.bugged_loss_features ? 0 : std::log(c.num_steps / 10);
  double rate[kScales], seen[kScales], top = c.count == 0 ? c.loss : -INFINITY;
  for (int j = 0; j < kScales; ++j) {
    rate[j] = -0.1 * std::exp(-longest * j / 9);
    seen[j] = -std::expm1((c.count + 1) * rate[j]);
    if (c.count) top = std::max(top, c.loss_mean[j] / seen[j]);
  }
  const double capped = top == 0 ? c.loss : std::min(c.loss, 2 * std::abs(top));
  float level[kScales];
  for (int j = 0; j < kScales; ++j) {
    c.loss_mean[j] -= std::expm1(rate[j]) * (capped - c.loss_mean[j]);
    level[j] = c.loss_mean[j] / seen[j];
    c.loss_low[j] = std::min(level[j], c.loss_low[j]);
  }
  for (int j = 0; j < 9; ++j) {
    const float trend = (level[j] - c.loss_low[j]) / std::max(level[j + 1] - c.loss_low[j], 1e-8f) - 1;
    course[j] = std::tanh(10 * (c.count / c.num_steps - kMilestones[j]));
    course[9 + j] = c.count < 2 ? 0 : std::clamp(trend, -1.0f, 1.0f);
  }
}

inline void steer_celo(const CeloController& c) {
  const Index size = c.lstm_size;
  const float* weights = c.weights;
  float course[kCourse], *hidden = c.lstm, *cell = c.lstm + size;
  read_course(c, course);
  const std::vector<float> pooled = dense(weights, course, kCourse, size);
  std::vector<float> x = dense(weights, course, kCourse, size);
  for (Index i = 0; i < size; ++i) x[i] += std::max(pooled[i], 0.0f);
  x.insert(x.end(), hidden, hidden + size);
  const std::vector<float> gates = dense(weights, x.data(), 2 * size, 4 * size);
  auto sigmoid = [](float value) { return 1 / (1 + std::exp(-value)); };
  for (Index i = 0; i < size; ++i) {
    cell[i] = sigmoid(gates[2 * size + i] + 1) * cell[i] + sigmoid(gates[i]) * std::tanh(gates[size + i]);
    hidden[i] = sigmoid(gates[3 * size + i]) * std::tanh(cell[i]);
  }
  const double gain = 0.1 * std::exp(dense(weights, hidden, size, 1)[0]) * c.step_mult;
  for (Index tensor = 0; tensor < c.tensor_count; ++tensor) {
    const double* moments = c.moments + tensor * kMoments;
    c.gains[tensor] = gain * std::sqrt(moments[1] / moments[kMostInputs] + 1e-9);
  }
}
