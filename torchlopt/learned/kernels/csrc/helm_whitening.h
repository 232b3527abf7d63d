// Helm's work on one tensor of one particle, a block or a tile at a time. See helm/whitening.py.
#pragma once
#include "helm_call.h"
#include "helm_controller.h"
#include "helm_tile.h"

namespace helm {

constexpr int kTile = 64;
using Tile = TileOf<kTile, kTile>;

// One side's block-diagonal factor.
struct Factor {
  float *moments, *roots;
  Index side, block;
  float mean_eigenvalue;

  Index width() const { return std::min(side, block); }
  Index blocks() const { return (side + block - 1) / block; }
  int length(Index number) const { return std::min(side - number * block, block); }
  Index offset(Index number) const { return number * block * width(); }

  template <class Tile>
  void read_root(Tile& out, Index number) const { out.read(roots + offset(number), width(), length(number), length(number)); }

  void measure() {
    double trace = 0;
    for (Index row = 0; row < side; ++row) trace += moments[row * width() + row % block];
    mean_eigenvalue = trace / side;
  }
};

struct Job {
  Array param, grad;
  float *momentum, *direction;
  Signals* signals;
  Index rows, columns;
  Factor left, right;  // A vector's second moments are left.moments.
  Means means{};
  Inputs inputs{};
  Controls controls{};
  float grad_scale = 0, direction_scale = 0, momentum_square = 0;

  Job(const HelmTensor& tensor, void* param, const void* grad, Index particle)
      : param(param, tensor.param_storage, particle * tensor.rows * tensor.columns),
        grad(grad, tensor.grad_storage, particle * tensor.rows * tensor.columns),
        momentum(tensor.history + 2 * particle * tensor.rows * tensor.columns),
        direction(momentum + tensor.rows * tensor.columns),
        signals(reinterpret_cast<Signals*>(tensor.signals) + particle),
        rows(tensor.rows), columns(tensor.columns), left{nullptr, nullptr, rows, kTile, 0}, right{nullptr, nullptr, columns, kTile, 0} {
    const Index left_size = rows * left.width(), both = left_size + columns * right.width();
    left.moments = tensor.factors + particle * (is_vector() ? columns : 2 * both);
    if (is_vector()) return;
    right.moments = left.moments + left_size;
    left.roots = left.moments + both;
    right.roots = right.moments + both;
  }

  bool is_vector() const { return rows == 1; }
  Index size() const { return rows * columns; }
  Index corner(Index row_block, Index column_block) const { return (row_block * columns + column_block) * kTile; }
};

template <class Tile>
struct WorkspaceOf {
  Tile tiles[4];
};
using Workspace = WorkspaceOf<Tile>;

// Takes the gradient into one block of the left factor's second moments, or of the right one's.
// read(tile, row block, column block) gives it. A side with no roots whitens nothing.
template <class Tile, class Read>
void accumulate_block(const Factor& left, const Factor& right, bool is_left, Index block, float rate, WorkspaceOf<Tile>& space, Read read) {
  Tile &grad = space.tiles[0], &other = space.tiles[1], &sum = space.tiles[3];
  const Factor &own = is_left ? left : right, &across = is_left ? right : left;
  Tile& whitened = across.roots ? space.tiles[2] : grad;
  const int length = own.length(block);
  for (Index turn = 0; turn < across.blocks(); ++turn) {
    const int depth = across.length(turn);
    if (is_left) read(other, block, turn), transpose(grad, other, length, depth);
    else read(grad, turn, block);
    if (across.roots) across.read_root(other, turn), multiply(whitened, other, grad, depth, depth, length);
    if (turn == 0) lower_gram<kOverwrite>(sum, whitened, depth, length);
    else lower_gram<kAdd>(sum, whitened, depth, length);
  }
  mirror(sum, length);
  const float share = 1.0f / across.side;
  float* const moments = own.moments + own.offset(block);
  for_tile(length, length, [&](int row, Index column, int count) INLINED {
    float* const at = moments + row * own.width() + column;
    const Vec old = load(at, count);
    store(at, old + rate * (share * load(&sum.at[row][column]) - old), count);
  });
}

inline void accumulate_block(const Job& job, bool is_left, Index block, Workspace& space) {
  accumulate_block(job.left, job.right, is_left, block, job.controls.moments_rate, space, [&](Tile& out, Index row_block, Index column_block) {
    const Index corner = job.corner(row_block, column_block);
    const float grad_scale = job.grad_scale;
    for_tile(job.left.length(row_block), job.right.length(column_block), [&](int row, Index column, int count) INLINED {
      store(&out.at[row][column], grad_scale * job.grad.read(corner + row * job.columns + column, count));
    });
  });
}

// Coupled Newton-Schulz iterations, less the products by the identity and those whose result is not used.
template <class Tile>
void refresh_block(const Factor& factor, Index block, float damping, WorkspaceOf<Tile>& space) {
  constexpr float kStretches[] = {1.644f, 1.644f, 1.644f, 1.6f, 1.43f, 1.18f};
  constexpr int kLast = 5;
  Tile *root = space.tiles, *inverse = root + 1, *correction = root + 2, *spare = root + 3;
  const int n = factor.length(block);
  auto scale_and_shift = [n](Tile& out, const Tile& in, float scale, float shift) {
    for_tile(n, n, [&](int row, Index column, int) INLINED { store(&out.at[row][column], scale * load(&in.at[row][column])); });
    for (int row = 0; row < n; ++row) out.at[row][row] += shift;
  };
  root->read(factor.moments + factor.offset(block), factor.width(), n, n);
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
  for_tile(n, n, [&](int row, Index column, int count) INLINED {
    store(factor.roots + factor.offset(block) + row * factor.width() + column, unscale * load(&inverse->at[row][column]), count);
  });
}

struct Squares {
  float momentum, direction;
};

// Steps the momentum, and writes the direction before its normalisation.
inline Squares whiten_tile(const Job& job, Index row_block, Index column_block, Workspace& space) {
  Tile &ahead = space.tiles[0], &root = space.tiles[1], &half = space.tiles[2];
  const int rows = job.left.length(row_block), columns = job.right.length(column_block);
  const Index corner = job.corner(row_block, column_block);
  const float grad_scale = job.grad_scale, rate = job.controls.momentum_rate, lookahead = job.controls.lookahead;
  Vec momentum_squares = {}, direction_squares = {};
  for_tile(rows, columns, [&](int row, Index column, int count) INLINED {
    const Index at = corner + row * job.columns + column;
    const Vec grad = grad_scale * job.grad.read(at, count), old = load(job.momentum + at, count);
    const Vec momentum = old + rate * (grad - old);
    store(job.momentum + at, momentum, count);
    store(&ahead.at[row][column], momentum + lookahead * (grad - momentum));
    momentum_squares += momentum * momentum;
  });
  job.right.read_root(root, column_block);
  multiply(half, ahead, root, rows, columns, columns);
  job.left.read_root(root, row_block);
  multiply(ahead, root, half, rows, rows, columns);
  for_tile(rows, columns, [&](int row, Index column, int count) INLINED {
    const Vec direction = keep(load(&ahead.at[row][column]), count);
    store(job.direction + corner + row * job.columns + column, direction, count);
    direction_squares += direction * direction;
  });
  return {total(momentum_squares), total(direction_squares)};
}

// The same for part of a vector.
inline Squares whiten_elements(const Job& job, Index begin, Index length) {
  const Controls controls = job.controls;
  Vec momentum_squares = {}, direction_squares = {};
  for_vectors(length, [&](Index offset, int count) INLINED {
    const Index at = begin + offset;
    const Vec grad = job.grad_scale * job.grad.read(at, count);
    Vec momentum = load(job.momentum + at, count), moments = load(job.left.moments + at, count);
    momentum += controls.momentum_rate * (grad - momentum);
    moments += controls.moments_rate * (grad * grad - moments);
    const Vec direction = (momentum + controls.lookahead * (grad - momentum)) * inverse_root(moments + controls.damping);
    store(job.momentum + at, momentum, count);
    store(job.left.moments + at, moments, count);
    store(job.direction + at, direction, count);
    momentum_squares += momentum * momentum;
    direction_squares += direction * direction;
  });
  return {total(momentum_squares), total(direction_squares)};
}

}  // namespace helm
