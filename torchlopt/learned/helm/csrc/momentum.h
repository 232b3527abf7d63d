// A matrix's momentum, in float32, bfloat16 or int8. See momentum.py.
#pragma once
#include <algorithm>

#include "../../kernels/csrc/storage.h"

namespace helm {

inline Index momentum_seed(Index count) {
  const std::uint32_t mixed = std::uint32_t(count) * 2654435761u;
  return (mixed ^ mixed >> 15) * 1540483477u >> 16;
}

// Its part in one row of one tile.
struct MomentumRow {
  Storage storage;
  void* data;
  Index first;  // In its particle's tensor.
  float* scale;

  INLINE Vec read(Index column, int lanes) const {
    if (storage != kInt8) return Array(data, storage, 0).read(first + column, lanes);
    Bytes bytes = {};
    std::memcpy(&bytes, (const char*)data + first + column, lanes);
    return *scale * __builtin_convertvector(__builtin_convertvector(bytes, Integers), Vec);
  }

  // `values` ends in zeros, up to a whole vector.
  INLINE void write(const float* values, int length, Index seed) const {
    if (storage != kInt8) {
      const Array array(data, storage, 0);
      return for_vectors(length, [&](Index column, int lanes) INLINED { array.write(first + column, load(values + column), lanes, seed); });
    }
    Vec sizes = {};
    for (int column = 0; column < length; column += kLanes) {
      const Vec size = magnitude(load(values + column));
      sizes = size > sizes ? size : sizes;
    }
    const float inverse = 1 / (*scale = std::max(largest(sizes) / kMostInt8, kLeastScale));
    for_vectors(length, [&](Index column, int lanes) INLINED {
      const Vec drawn = __builtin_convertvector((Integers)draws(first + column, seed), Vec);
      // Above 0, the conversion rounds down.
      const Vec lifted = clip(inverse * load(values + column) + 0x1p-16f * drawn, kMostInt8) + 128;
      const Bytes bytes = __builtin_convertvector(__builtin_convertvector(lifted, Integers) - 128, Bytes);
      std::memcpy((char*)data + first + column, &bytes, lanes);
    });
  }

 private:
  static constexpr float kMostInt8 = 127, kLeastScale = 1e-30f;
  using Bytes = std::int8_t __attribute__((vector_size(kLanes)));
  using Integers = std::int32_t __attribute__((vector_size(4 * kLanes)));
};

}  // namespace helm
