// The per-element MLP: elements lie across the lanes, and each weight is broadcast.
#pragma once
#include <algorithm>

#include "simd.h"

// Hidden units are computed this many at a time, so their number is padded to a multiple of it.
constexpr int kUnits = 4;

using Activations = Vec[kBlock];

// Computes kOutputs units for kVectors vectors. `sums` comes in holding the biases.
template <int kOutputs, int kVectors>
INLINE void add_products(const Activations* in, Index inputs, const float* weights, Index stride,
                         Vec (&sums)[kOutputs][kVectors]) {
  _Pragma("GCC unroll 4") for (Index i = 0; i < inputs; ++i) {
    UNROLL for (int unit = 0; unit < kOutputs; ++unit) {
      const float weight = weights[i * stride + unit];
      UNROLL for (int v = 0; v < kVectors; ++v) sums[unit][v] += weight * in[i][v];
    }
  }
}

template <int kVectors, class Bias>
INLINE void relu_layer(const Activations* in, Index inputs, const float* weights, Index width, Bias bias, Activations* out) {
  for (Index first = 0; first < width; first += kUnits) {
    Vec sums[kUnits][kVectors];
    UNROLL for (int unit = 0; unit < kUnits; ++unit) {
      UNROLL for (int v = 0; v < kVectors; ++v) sums[unit][v] = bias(first + unit, v);
    }
    add_products(in, inputs, weights + first, width, sums);
    UNROLL for (int unit = 0; unit < kUnits; ++unit) {
      UNROLL for (int v = 0; v < kVectors; ++v) out[first + unit][v] = at_least(sums[unit][v], 0.0f);
    }
  }
}

// One thread's padded copy of a network, with the inputs' normalisers folded into the first layer.
class Network {
 public:
  static Index padded(Index hidden_size) { return (hidden_size + kUnits - 1) / kUnits * kUnits; }
  static Index vectors_needed(const Networks& networks) {
    const Index width = padded(networks.hidden_size);
    const Index floats = (kMostInputs + 1) * width + (networks.hidden_layers - 1) * (width + 1) * width + 2 * (width + 1);
    return 2 * width * kBlock + floats / kLanes + 1;
  }

  const Index width;

  Network(const Networks& networks, const float* from, const float* normalisers, int inputs, Vec* memory)
      : width(padded(networks.hidden_size)), layers_(networks.hidden_layers), inputs_(inputs),
        front_((Activations*)memory), back_(front_ + width), first_((float*)(back_ + width)) {
    const Index size = networks.hidden_size;
    float* to = first_;
    auto copy_row = [&](Index length, Index padded_length, float scale) {
      for (Index i = 0; i < length; ++i) to[i] = scale * from[i];
      for (Index i = length; i < padded_length; ++i) to[i] = 0;
      from += length;
      to += padded_length;
    };
    for (int i = 0; i <= inputs; ++i) copy_row(size, width, i < inputs ? normalisers[i] : 1.0f);
    for (Index layer = 1; layer <= layers_; ++layer) {
      const Index length = layer < layers_ ? size : 2, padded_length = layer < layers_ ? width : 2;
      if (size == width) {
        copy_row(size * length, size * length, 1.0f);
      } else {
        for (Index i = 0; i < width; ++i) copy_row(i < size ? length : 0, padded_length, 1.0f);
      }
      copy_row(length, padded_length, 1.0f);
    }
  }

  const float* first_weights(int input) const { return first_ + input * width; }
  const float* first_bias() const { return first_weights(inputs_); }

  // `inputs(vector, values)` makes the first kCount inputs. `bias(unit, vector)` stands for the others and the first bias.
  template <int kCount, int kVectors, class Inputs, class Bias>
  INLINE void run(Inputs inputs, Bias bias, Vec (&outputs)[2][kVectors]) const {
    Activations staged[kCount], *in = front_, *out = back_;
    UNROLL for (int v = 0; v < kVectors; ++v) {
      Vec values[kCount];
      inputs(v, values);
      UNROLL for (int i = 0; i < kCount; ++i) staged[i][v] = values[i];
    }
    relu_layer<kVectors>(staged, kCount, first_, width, bias, in);
    const float* weights = first_bias() + width;
    for (Index layer = 1; layer < layers_; ++layer, weights += (width + 1) * width) {
      const float* biases = weights + width * width;
      relu_layer<kVectors>(in, width, weights, width, [&](Index unit, int) INLINED { return splat(biases[unit]); }, out);
      std::swap(in, out);
    }
    UNROLL for (int unit = 0; unit < 2; ++unit) {
      UNROLL for (int v = 0; v < kVectors; ++v) outputs[unit][v] = splat(weights[2 * width + unit]);
    }
    add_products(in, width, weights, 2, outputs);
  }

  // The same for a width of kUnits, whose activations fit in registers.
  template <int kCount, int kVectors, class Inputs, class Bias>
  INLINE void run_narrow(Inputs inputs, Bias bias, Vec (&outputs)[2][kVectors]) const {
    Vec hidden[kVectors][kUnits];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      Vec values[kCount];
      inputs(v, values);
      UNROLL for (int unit = 0; unit < kUnits; ++unit) {
        Vec sum = bias(unit, v);
        UNROLL for (int i = 0; i < kCount; ++i) sum += first_[i * kUnits + unit] * values[i];
        hidden[v][unit] = at_least(sum, 0.0f);
      }
    }
    const float* weights = first_bias() + kUnits;
    for (Index layer = 1; layer < layers_; ++layer, weights += (kUnits + 1) * kUnits) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        Vec sums[kUnits];
        UNROLL for (int unit = 0; unit < kUnits; ++unit) sums[unit] = narrow_unit(hidden[v], weights + unit, kUnits);
        UNROLL for (int unit = 0; unit < kUnits; ++unit) hidden[v][unit] = at_least(sums[unit], 0.0f);
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      UNROLL for (int unit = 0; unit < 2; ++unit) outputs[unit][v] = narrow_unit(hidden[v], weights + unit, 2);
    }
  }

 private:
  static INLINE Vec narrow_unit(const Vec (&in)[kUnits], const float* weights, int stride) {
    Vec sum = splat(weights[kUnits * stride]);
    UNROLL for (int i = 0; i < kUnits; ++i) sum += weights[i * stride] * in[i];
    return sum;
  }

  const Index layers_;
  const int inputs_;
  Activations *const front_, *const back_;
  float* const first_;
};
