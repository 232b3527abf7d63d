// Parameters and gradients in any of their three dtypes, read and written as float32.
#pragma once
#include "simd.h"

INLINE Vec from_float16(Bits half) {
  const Bits magnitude = (half & 0x7fff) << 13, exponent = half & 0x7c00;
  const Bits normal = magnitude + (112u << 23);
  // Going through 2^-14 keeps float32 denormals, which are flushed, out of the conversion.
  const Bits small = (Bits)((Vec)(magnitude + (113u << 23)) - 0x1p-14f);
  const Bits finite = exponent == 0 ? small : normal;
  return (Vec)((exponent == 0x7c00 ? (magnitude | 0x7f800000) : finite) | (half & 0x8000) << 16);
}

// Both round to nearest, ties to even.
INLINE Bits to_float16(Vec x) {
  const Bits magnitude = (Bits)x & 0x7fffffff;
  const Bits normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats near 0.5 are 2^-24 apart, as float16's denormals are, so the addition does the rounding.
  const Bits small = (Bits)((Vec)magnitude + 0.5f) - 0x3f000000;
  Bits half = magnitude < (113u << 23) ? small : normal;
  half = magnitude >= (143u << 23) ? Bits{} + 0x7c00 : half;
  half = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : half;
  return half | ((Bits)x >> 16 & 0x8000);
}

INLINE Bits to_bfloat16(Vec x) {
  const Bits bits = (Bits)x;
  return (bits & 0x7fffffff) > 0x7f800000 ? Bits{} + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The numbers by which the elements from `first` on are rounded, as _rounding.py describes.
INLINE Bits draws(Index first, Index steps_taken) {
  Bits index;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) index[lane] = lane * 19463u;
  return (index + (std::uint32_t(first) * 19463u + std::uint32_t(steps_taken) * 40521u)) & 0xffff;
}

// x moved to a neighbour that half precision holds. It begins at element `first`.
INLINE Vec round_stochastically(Vec x, Storage storage, Index first, Index steps_taken) {
  const Bits drawn = draws(first, steps_taken);
  const Bits magnitude = (Bits)x & 0x7fffffff;
  Bits rounded;
  if (storage == kBfloat16) {
    rounded = ((Bits)at_most((Vec)magnitude, 0x1.fep127f) + drawn) & 0xffff0000;
  } else {
    const Vec size = at_most((Vec)magnitude, 65504.0f), lift = size < 0x1p-14f ? splat(0x1p-14f) : Vec{};
    rounded = (Bits)((Vec)(((Bits)(size + lift) + (drawn >> 3)) & 0xffffe000) - lift);
  }
  return magnitude < 0x7f800000 ? (Vec)(rounded | ((Bits)x ^ magnitude)) : x;
}

// A parameter less entries such as a mask's -inf, which are neither measured nor decayed.
INLINE Vec moderate(Vec param) { return (Vec)((Bits)param & 0x7fffffff) < 0x1p40f ? param : Vec{}; }

INLINE Index bytes_of(Storage storage) { return storage == kFloat32 ? 4 : storage == kInt8 ? 1 : 2; }

struct Array {
  char* data;
  Storage storage;

  Array(const void* base, Storage storage, Index offset)
      : data((char*)base + offset * bytes_of(storage)), storage(storage) {}

  INLINE Vec read(Index at, int count) const {
    if (__builtin_expect(storage == kFloat32, 1)) return load((const float*)data + at, count);
    const Bits bits = __builtin_convertvector(read_halves((const std::uint16_t*)data + at, count), Bits);
    return storage == kBfloat16 ? (Vec)(bits << 16) : from_float16(bits);
  }

  INLINE void write(Index at, Vec x, int count, Index steps_taken) const {
    if (__builtin_expect(storage == kFloat32, 1)) return store((float*)data + at, x, count);
    x = round_stochastically(x, storage, at, steps_taken);
    const Halves halves = __builtin_convertvector(storage == kBfloat16 ? to_bfloat16(x) : to_float16(x), Halves);
    std::uint16_t* to = (std::uint16_t*)data + at;
    if (count == kLanes) *(UnalignedHalves*)to = halves;
    else for (int lane = 0; lane < count; ++lane) to[lane] = halves[lane];
  }

  INLINE void prefetch(Index at) const { __builtin_prefetch(data + at * bytes_of(storage), 0, 2); }

 private:
  typedef std::uint16_t UnalignedHalves __attribute__((vector_size(2 * kLanes), aligned(2)));

  static INLINE Halves read_halves(const std::uint16_t* from, int count) {
    if (count == kLanes) return *(const UnalignedHalves*)from;
    Halves halves = {};
    for (int lane = 0; lane < count; ++lane) halves[lane] = from[lane];
    return halves;
  }
};
