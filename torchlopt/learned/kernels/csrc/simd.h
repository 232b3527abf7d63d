// One vector type and its few operations, for whichever instruction set the compiler was given.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstring>

#include "call.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

// kBlock vectors go through the network together: as many as leave the accumulators in registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kBlock = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kBlock = 3;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kBlock = 4;
#else
constexpr int kLanes = 4, kBlock = 2;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
// Stores through it can alias floats only, so the compiler keeps pointers and sizes in registers.
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));

INLINE Vec splat(float value) { return value - Vec{}; }

// Both keep a NaN in x.
#if defined(__AVX512F__)
INLINE Vec at_least(Vec x, float bound) { return _mm512_maskz_max_ps(0xffff, splat(bound), x); }
INLINE Vec at_most(Vec x, float bound) { return _mm512_maskz_min_ps(0xffff, splat(bound), x); }
#elif defined(__AVX2__)
INLINE Vec at_least(Vec x, float bound) { return _mm256_max_ps(splat(bound), x); }
INLINE Vec at_most(Vec x, float bound) { return _mm256_min_ps(splat(bound), x); }
#else
INLINE Vec at_least(Vec x, float bound) { return splat(bound) > x ? splat(bound) : x; }
INLINE Vec at_most(Vec x, float bound) { return splat(bound) < x ? splat(bound) : x; }
#endif

INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }
INLINE Vec clip(Vec x, float bound) { return at_most(at_least(x, -bound), bound); }

INLINE Vec inverse_root(Vec x) {
#if defined(__AVX512F__)
  const Vec estimate = _mm512_maskz_rsqrt14_ps(0xffff, x);
  return estimate + 0.5f * estimate * (1.0f - x * estimate * estimate);
#elif defined(__AVX2__)
  return 1.0f / (Vec)_mm256_sqrt_ps(x);
#elif defined(__x86_64__)
  return 1.0f / (Vec)_mm_sqrt_ps(x);
#elif defined(__aarch64__)
  return 1.0f / (Vec)vsqrtq_f32((float32x4_t)x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = 1.0f / std::sqrt(x[lane]);
  return x;
#endif
}

// 2^n * exp(r) with |r| <= ln(2) / 2, where six terms of the series reach float32's precision.
INLINE Vec exponential(Vec x) {
  constexpr float kRoundToInteger = 12582912.0f;
  x = at_most(at_least(x, -88.0f), 89.0f);
  const Vec shifted = x * 1.44269504f + kRoundToInteger, n = shifted - kRoundToInteger;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f, square = r * r;
  const Vec high = (1 / 24.0f + r * (1 / 120.0f)) + square * (1 / 720.0f);
  const Vec series = (1.0f + r) + square * ((0.5f + r * (1 / 6.0f)) + square * high);
  return series * (Vec)(((Bits)shifted + 127) << 23);
}

INLINE float total(Vec x) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[kLanes / 4], sum = {};
  std::memcpy(quads, &x, sizeof x);
  for (const Quad quad : quads) sum += quad;
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE float largest(Vec x) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &x, sizeof x);
  Quad most = quads[0];
  for (const Quad quad : quads) most = quad > most ? quad : most;
  return std::max(std::max(most[0], most[2]), std::max(most[1], most[3]));
}

// All bits set in the first `count` lanes.
INLINE Bits first_lanes(int count) {
  Bits lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return (Bits)(lanes < (std::uint32_t)count);
}

INLINE Vec keep(Vec x, int count) { return count == kLanes ? x : (Vec)((Bits)x & first_lanes(count)); }

// Lanes past `count` read as zero, and their memory is not touched.
INLINE Vec load(const float* from, int count = kLanes) {
  if (count == kLanes) return *(const UnalignedVec*)from;
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, (__m256i)first_lanes(count));
#else
  Vec x = {};
  for (int lane = 0; lane < count; ++lane) x[lane] = from[lane];
  return x;
#endif
}

INLINE void store(float* to, Vec x, int count = kLanes) {
  if (count == kLanes) {
    *(UnalignedVec*)to = x;
    return;
  }
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
#else
  for (int lane = 0; lane < count; ++lane) to[lane] = x[lane];
#endif
}

// Calls body(offset, count) over [0, size). Whole vectors get a constant count, so their masks vanish.
template <class Body>
INLINE void for_vectors(Index size, Body body) {
  Index offset = 0;
  for (; offset + kLanes <= size; offset += kLanes) body(offset, kLanes);
  if (offset < size) body(offset, int(size - offset));
}

// Momenta of idle elements decay into denormals, which cost some processors a hundred cycles each.
class FlushDenormals {
#if defined(__x86_64__)
  const unsigned saved_ = _mm_getcsr();

 public:
  FlushDenormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }
#else
 public:
  FlushDenormals() {}
#endif
};
