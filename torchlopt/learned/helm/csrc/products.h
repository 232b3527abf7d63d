// Small matrices, which stay in a core's own caches while they are multiplied.
#pragma once
#include <algorithm>
#include <utility>

#include "../../kernels/csrc/storage.h"

namespace helm {

// Entries outside the rows and columns in use hold leftovers. No product lets them into one in use.
// Rows that lie 512 bytes apart would share a few sets of the cache.
struct alignas(64) Tile {
  static constexpr int kSide = 128;
  float at[kSide][kSide + 16];
};

// Calls body(row, column, count) for each vector of a matrix.
template <class Body>
INLINE void for_tile(int rows, int columns, Body body) {
  for (int row = 0; row < rows; ++row) for_vectors(columns, [&](Index column, int count) INLINED { body(row, column, count); });
}

enum Side { kAsItIs, kTransposed };
enum Result { kOverwrite, kAdd };

template <Side kLeft, Result kResult, int kVectors>
INLINE void multiply_columns(Tile& out, const Tile& left, const Tile& right, int first_row, int rows, int depth, int column) {
  // Enough sums at once to hide the latency of their additions.
  constexpr int kRows = 2 * kVectors <= kBlock ? 8 : 4;
  for (int top = first_row; top < rows; top += kRows) {
    Vec sums[kRows][kVectors];
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = kResult == kAdd ? load(&out.at[top + row][column + v * kLanes]) : Vec{};
    }
    for (int k = 0; k < depth; ++k) {
      Vec line[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) line[v] = load(&right.at[k][column + v * kLanes]);
      UNROLL for (int row = 0; row < kRows; ++row) {
        const Vec factor = splat(kLeft == kTransposed ? left.at[k][top + row] : left.at[top + row][k]);
        UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] += factor * line[v];
      }
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int v = 0; v < kVectors; ++v) store(&out.at[top + row][column + v * kLanes], sums[row][v]);
    }
  }
}

// out (rows, columns) gets left (rows, depth) times right (depth, columns). It must be neither of them.
template <Side kLeft = kAsItIs, Result kResult = kOverwrite>
void multiply(Tile& out, const Tile& left, const Tile& right, int rows, int depth, int columns, int first_row = 0) {
  for (int column = 0; column < columns; column += kBlock * kLanes) {
    switch (std::min(kBlock, (columns - column + kLanes - 1) / kLanes)) {
      case 1: multiply_columns<kLeft, kResult, 1>(out, left, right, first_row, rows, depth, column); break;
      case 2: multiply_columns<kLeft, kResult, 2>(out, left, right, first_row, rows, depth, column); break;
      case 3: multiply_columns<kLeft, kResult, 3>(out, left, right, first_row, rows, depth, column); break;
      default: multiply_columns<kLeft, kResult, kBlock>(out, left, right, first_row, rows, depth, column);
    }
  }
}

// Symmetric results are computed in bands of this many rows, each only as far as the diagonal.
constexpr int kBand = 16;

// The lower bands of in^T in, where `in` is (depth, side).
template <Result kResult>
void lower_gram(Tile& out, const Tile& in, int depth, int side) {
  for (int top = 0; top < side; top += kBand) {
    const int end = std::min(side, top + kBand);
    multiply<kTransposed, kResult>(out, in, in, end, depth, end, top);
  }
}

// The lanes of a and b in turn, from lane kFrom on.
template <int kFrom, int... kLane>
INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFrom + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Bits{(kFrom + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

// One square of kLanes by kLanes, whose corner in `in` is (top, left).
INLINE void transpose_square(Tile& out, const Tile& in, int top, int left) {
  constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>{};
  Vec lines[kLanes], next[kLanes];
  UNROLL for (int line = 0; line < kLanes; ++line) lines[line] = load(&in.at[top + line][left]);
  // Each perfect shuffle moves one bit of an entry's place from its row to its column.
  UNROLL for (int bit = 1; bit < kLanes; bit *= 2) {
    UNROLL for (int line = 0; line < kLanes / 2; ++line) {
      next[2 * line] = interleave<0>(lines[line], lines[line + kLanes / 2], kEachLane);
      next[2 * line + 1] = interleave<kLanes / 2>(lines[line], lines[line + kLanes / 2], kEachLane);
    }
    UNROLL for (int line = 0; line < kLanes; ++line) lines[line] = next[line];
  }
  UNROLL for (int line = 0; line < kLanes; ++line) store(&out.at[left + line][top], lines[line]);
}

inline void transpose(Tile& out, const Tile& in, int rows, int columns) {
  for (int top = 0; top < rows; top += kLanes) {
    for (int left = 0; left < columns; left += kLanes) transpose_square(out, in, top, left);
  }
}

// Completes what lower_gram has begun.
inline void mirror(Tile& tile, int side) {
  for (int top = kBand; top < side; top += kLanes) {
    for (int left = 0; left < top / kBand * kBand; left += kLanes) transpose_square(tile, tile, top, left);
  }
}

}  // namespace helm
