// The factors' second moments and inverse roots, a block at a time. See whitening.py.
#pragma once
#include "products.h"

namespace helm {

// One side's block-diagonal factor. What is called a block here spans a tile, and may be made of narrower ones.
struct Factor {
  float *moments, *roots;
  Index side, block, width;
  float mean_eigenvalue;

  Index blocks() const { return (side + block - 1) / block; }
  int length(Index number) const { return std::min(side - number * block, block); }

  // Calls body(row, column, place in the factor, count) for each vector of a block that is stored.
  template <class Body>
  INLINE void for_stored(Index number, Body body) const {
    const Index n = length(number), stride = width, top = number * block, spread = stride < n ? block - stride : 0;
    for (int row = 0; row < n; ++row) {
      const Index first = row & spread, place = (top + row) * stride;
      for_vectors(std::min(stride, n - first), [&](Index column, int count) INLINED { body(row, first + column, place + column, count); });
    }
  }

  void read(Tile& out, const float* half, Index number) const {
    const int n = length(number);
    if (width < n) for_tile(n, n, [&](int row, Index column, int) INLINED { store(&out.at[row][column], Vec{}); });
    for_stored(number, [&](int row, Index column, Index place, int count) INLINED { store(&out.at[row][column], load(half + place, count)); });
  }

  void measure() {
    double trace = 0;
    for (Index row = 0; row < side; ++row) trace += moments[row * width + row % width];
    mean_eigenvalue = trace / side;
  }
};

struct Workspace {
  Tile tiles[4];
};

// Takes the gradient into one block of the left factor's second moments, or of the right one's.
// read(tile, row block, column block) gives it. A side with no roots whitens nothing.
template <class Read>
void accumulate_block(const Factor& left, const Factor& right, bool is_left, Index block, float rate, Workspace& space, Read read) {
  Tile &grad = space.tiles[0], &other = space.tiles[1], &sum = space.tiles[3];
  const Factor &own = is_left ? left : right, &across = is_left ? right : left;
  Tile& whitened = across.roots ? space.tiles[2] : grad;
  const int length = own.length(block);
  for (Index turn = 0; turn < across.blocks(); ++turn) {
    const int depth = across.length(turn);
    if (is_left) read(other, block, turn), transpose(grad, other, length, depth);
    else read(grad, turn, block);
    if (across.roots) across.read(other, across.roots, turn), multiply(whitened, other, grad, depth, depth, length);
    if (turn == 0) lower_gram<kOverwrite>(sum, whitened, depth, length);
    else lower_gram<kAdd>(sum, whitened, depth, length);
  }
  mirror(sum, length);
  const float share = 1.0f / across.side;
  own.for_stored(block, [&](int row, Index column, Index place, int count) INLINED {
    const Vec old = load(own.moments + place, count);
    store(own.moments + place, old + rate * (share * load(&sum.at[row][column]) - old), count);
  });
}

// Coupled Newton-Schulz iterations, less the products by the identity and those whose result is not used.
inline void refresh_block(const Factor& factor, Index block, float damping, Workspace& space) {
  constexpr float kStretches[] = {1.644f, 1.644f, 1.644f, 1.6f, 1.43f, 1.18f};
  constexpr int kLast = 5;
  Tile *root = space.tiles, *inverse = root + 1, *correction = root + 2, *spare = root + 3;
  const int n = factor.length(block);
  auto scale_and_shift = [n](Tile& out, const Tile& in, float scale, float shift) {
    for_tile(n, n, [&](int row, Index column, int) INLINED { store(&out.at[row][column], scale * load(&in.at[row][column])); });
    for (int row = 0; row < n; ++row) out.at[row][row] += shift;
  };
  factor.read(*root, factor.moments, block);
  scale_and_shift(*root, *root, 1 / (factor.mean_eigenvalue + 1e-20f), 0);
  Vec squares = {};
  for_tile(n, n, [&](int row, Index column, int) INLINED { squares += load(&root->at[row][column]) * load(&root->at[row][column]); });
  const float bound = std::sqrt(total(squares)) + damping;
  scale_and_shift(*root, *root, 1 / bound, damping / bound);
  for (int turn = 0; turn <= kLast; ++turn) {
    const float stretch = kStretches[turn];
    if (turn > 0) multiply(*correction, *inverse, *root, n, n, n);
    scale_and_shift(*correction, turn > 0 ? *correction : *root, -0.5f * stretch * stretch * stretch, 1.5f * stretch);
    if (turn < kLast) multiply(*spare, *root, *correction, n, n, n), std::swap(root, spare);
    if (turn > 0) multiply(*spare, *correction, *inverse, n, n, n), std::swap(inverse, spare);
    else std::swap(inverse, correction);
  }
  const float unscale = 1 / std::sqrt(bound);
  factor.for_stored(block, [&](int row, Index column, Index place, int count) INLINED {
    store(factor.roots + place, unscale * load(&inverse->at[row][column]), count);
  });
}

}  // namespace helm
