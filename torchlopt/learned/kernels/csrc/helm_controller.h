// Helm's controller. helm/controller.py is the same in torch, and explains it.
#pragma once
#include <algorithm>
#include <cmath>

#include "simd.h"

namespace helm {

constexpr int kInputs = 21, kPooled = 5, kOutputs = 6, kMostHidden = 256;
constexpr float kTiny = 1e-30f;

struct Signals {
  float age, first_square, grad_square, slow_log, agreement, run_agreement, cosine, momentum_square, slope, alignment;
};

struct Means {
  float grad_square, param_square, grad_momentum, grad_direction;
};

struct Controls {
  float step, momentum_rate, lookahead, decay, moments_rate, damping;
};

inline Index weight_count(Index hidden, int inputs, int outputs) { return (inputs + 1) * hidden + (hidden + inputs + 1) * outputs; }

inline float toward(float from, float to, float rate) { return from + rate * (to - from); }
inline float bounded(float x, float bound) { return bound * std::tanh(x / bound); }
inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

inline void observe(Signals& signals, const Means& means, float num_steps) {
  const float even = 1 / (signals.age + 1), rate = std::max(even, 0.1f);
  if (signals.age == 0) signals.first_square = means.param_square;
  signals.grad_square = toward(signals.grad_square, means.grad_square, rate);
  const float slope = means.grad_direction / std::sqrt(signals.grad_square + kTiny);
  const float agreement = std::tanh(slope / (std::abs(signals.slope) + 1e-6f));
  const float cosine = means.grad_momentum / std::sqrt(means.grad_square + kTiny) / std::sqrt(signals.momentum_square + 1e-12f);
  signals.slow_log = toward(signals.slow_log, std::log(signals.grad_square + kTiny), std::max(even, 10 / (num_steps + 10)));
  signals.agreement = toward(signals.agreement, agreement, rate);
  signals.run_agreement = toward(signals.run_agreement, agreement, even);
  signals.cosine = toward(signals.cosine, cosine, rate);
}

// One tensor's inputs. Those after the first kPooled are the model's means of these, which the caller adds up.
struct Inputs {
  float values[kInputs], size, progress;
  bool is_vector;

  Inputs() = default;
  Inputs(const Signals& signals, const Means& means, float rows, float columns, float count, float num_steps)
      : size(rows == 1 ? columns : std::sqrt(rows * columns)), progress(std::min(count, num_steps - 1) / num_steps), is_vector(rows == 1) {
    const float first_scale = 0.5f * std::log(signals.first_square * size + 0.1f);
    const float all[kInputs] = {
        bounded(first_scale + 0.4f, 2),
        3 * signals.agreement,
        3 * signals.run_agreement,
        bounded(0.5f * std::log(10 * signals.momentum_square + 1e-3f), 1.5f),
        bounded(std::log(signals.grad_square + kTiny) - signals.slow_log, 1.5f),
        0, 0, 0, 0, 0,
        2 * progress - 1,
        2 / (1 + 20 * progress),
        0.5f * std::log(1.01f - progress) + 0.4f,
        bounded(0.7f * std::log(num_steps / 500), 2),
        20 / (10 + signals.age),
        is_vector ? 1.0f : -1.0f,
        bounded(std::log(size / 64), 1.5f),
        is_vector ? 0 : bounded(0.7f * std::abs(std::log(rows / columns)), 2) - 1,
        bounded(0.5f * std::log(means.param_square * size + 0.1f) - first_scale, 2),
        3 * signals.cosine,
        3 * signals.alignment - 2,
    };
    std::copy_n(all, kInputs, values);
  }
};

template <int kIn, int kOut>
void run_network(const float* weights, Index hidden_size, const float (&inputs)[kIn], float (&out)[kOut]) {
  const float *hidden_b = weights + kIn * hidden_size, *output_w = hidden_b + hidden_size;
  const float *skip_w = output_w + hidden_size * kOut, *output_b = skip_w + kIn * kOut;
  float hidden[kMostHidden];
  for_vectors(hidden_size, [&](Index unit, int count) INLINED {
    Vec sum = load(hidden_b + unit, count);
    for (int input = 0; input < kIn; ++input) sum += inputs[input] * load(weights + input * hidden_size + unit, count);
    store(hidden + unit, 1.0f - 2.0f / (exponential(2.0f * clip(sum, 20)) + 1.0f));
  });
  for (int output = 0; output < kOut; ++output) {
    float sum = output_b[output];
    for (Index unit = 0; unit < hidden_size; ++unit) sum += hidden[unit] * output_w[unit * kOut + output];
    for (int input = 0; input < kIn; ++input) sum += inputs[input] * skip_w[input * kOut + output];
    out[output] = bounded(sum, 3);
  }
}

inline Controls decide(const float* weights, Index hidden_size, const Inputs& inputs, float age, float num_steps) {
  float out[kOutputs];
  run_network(weights, hidden_size, inputs.values, out);
  const float stature = inputs.is_vector ? 0 : 0.5f * inputs.values[0];
  const float peak = inputs.is_vector ? 0.008f * std::pow(inputs.size / 64, -0.5f) : 0.0045f * std::pow(inputs.size / 64, -0.75f);
  const float schedule = std::min((age + 1) / (0.05f * num_steps), 1.0f) * (1 - inputs.progress);
  return {
      peak * std::pow(num_steps / 1000, -0.25f) * schedule * std::exp(stature + out[0]),
      sigmoid(out[1] - 2),
      sigmoid(2 * out[2] - 3),
      0.03f * std::exp(std::min(2 * out[3], 4.0f)),
      std::max(sigmoid(out[4] - 3), 1 / (age + 1)),
      0.003f * std::exp(2 * out[5]),
  };
}

}  // namespace helm
