// The work on one matrix of one particle, a block or a tile at a time. See tiles.py.
#pragma once
#include <array>

#include "call.h"
#include "momentum.h"
#include "whitening.h"

namespace helm {

using Sums = std::array<float, kSumCount>;

constexpr float kClip = 5, kMostBoost = 16, kMostCoasting = 10, kMostDecayed = 2;
// The elements in one task of a pass that needs no tiles.
constexpr Index kChunk = 8192;

// A parameter and its gradient, as a copy that no store can alias. With kFloat32s, the loops know their dtype.
template <bool kFloat32s>
struct Elements {
  Array param, grad;
  Index first, count;
  float step, decay, cautious_decay, table_decay;

  INLINE Vec parameter(Index at, int lanes) const { return known(param).read(first + at, lanes); }
  INLINE Vec gradient(Index at, int lanes) const { return known(grad).read(first + at, lanes); }

  INLINE void descend(Index at, int lanes, Vec direction) const {
    const Vec old = parameter(at, lanes), decayed = moderate(old);
    Vec own_decay = cautious_decay * at_most(at_least(decayed > 0 ? 2 * direction : -2 * direction, 0), 1);
    if (table_decay != 0) own_decay += table_decay * kMostDecayed / at_least(magnitude(decayed), kMostDecayed);
    known(param).write(first + at, old - (step * (direction + own_decay * clip(decayed, kMostDecayed)) + decay * decayed), lanes, count);
  }

  template <class Stored>
  static INLINE Stored known(Stored stored) {
    if (kFloat32s) stored.storage = kFloat32;
    return stored;
  }
};

struct Job {
  const TensorRecord* record;
  const Controls* controls;
  Array param, grad;
  // Where it begins in its particle's tensor.
  Index first;
  // The rows are those of the gradient. The parameter and the state have them at `own_row`.
  Index rows, columns, sample, bands, column_blocks;
  void* momentum;  // Of its particle.
  float *momentum_scales, *trace, *row_squares;
  Factor left, right;
  // What the step is multiplied by, the share of each entry that goes in any case, and the draw for rounding.
  float lr, shrink;
  Index count;

  Kind kind() const { return record->kind; }
  bool is_listed() const { return record->listed_count >= 0; }
  Index own_row(Index row) const { return is_listed() ? record->listed_rows[row] : row; }
  // In 32 bits, since a division takes as long as a narrow row's arithmetic.
  Index first_watched(Index row) const { return bands == 1 ? 0 : std::min(unsigned(row & (left.block - 1)) % unsigned(bands) * sample, columns - sample); }
  Index size() const { return rows * columns; }
  Index chunk_rows() const { return std::max<Index>(1, kChunk / columns); }
  Index chunks() const { return (rows + chunk_rows() - 1) / chunk_rows(); }
  Index corner(Index row_block, Index column_block) const { return (row_block * columns + column_block) * left.block; }

  INLINE Vec gradient(Index at, int lanes) const { return grad.read(first + at, lanes); }

  INLINE MomentumRow momentum_row(Index row, Index column_block) const {
    float* const scale = momentum_scales ? momentum_scales + row * column_blocks + column_block : nullptr;
    return {record->momentum_storage, momentum, first + row * columns + column_block * right.block, scale};
  }

  bool has_only_float32s() const { return param.storage == kFloat32 && grad.storage == kFloat32 && record->momentum_storage == kFloat32; }

  template <bool kFloat32s = false>
  INLINE Elements<kFloat32s> elements() const {
    const float step = lr * controls->step;
    return {param, grad, first, count, step, step * controls->decay + shrink, controls->cautious_decay, controls->table_decay};
  }

  Job(const TensorRecord& record, const Controls* controls, void* params, const void* grads, Index particle, Index matrix, Index count)
      : record(&record), controls(controls),
        param(params, record.param_storage, particle * record.matrices * record.rows * record.columns),
        grad(is_listed() ? record.listed_grad : grads, record.grad_storage, particle * record.matrices * record.rows * record.columns),
        first(matrix * record.rows * record.columns), rows(is_listed() ? record.listed_count : record.rows), columns(record.columns), sample(record.sample), bands(record.bands),
        left{nullptr, nullptr, rows, record.block, record.left_width, 0}, right{nullptr, nullptr, columns, record.block, record.right_width, 0},
        lr(record.step_size[0]), shrink(record.step_size[0] * record.step_size[1]), count(count) {
    auto own = [&](float* entry, Index each) { return entry ? entry + (particle * record.matrices + matrix) * each : nullptr; };
    trace = own(record.trace, rows * sample);
    momentum = is_listed() || !record.momentum ? nullptr : (char*)record.momentum + bytes_of(record.momentum_storage) * particle * record.matrices * size();
    column_blocks = right.blocks();
    momentum_scales = own(record.momentum_scales, rows * column_blocks);
    row_squares = own(record.row_squares, rows * column_blocks);
    for (auto [factor, entry] : {std::pair{&left, record.left}, std::pair{&right, record.right}}) {
      if (!entry) continue;
      const Index each = factor->side * factor->width;
      factor->moments = entry + (2 * particle * record.matrices + matrix) * each;
      factor->roots = factor->moments + record.matrices * each;
    }
  }
};

template <bool kFloat32s>
Sums measure(const Job& shared, Index chunk) {
  const Job job = shared;
  const Elements<kFloat32s> elements = job.elements<kFloat32s>();
  const Index top = chunk * job.chunk_rows(), rows = std::min(job.chunk_rows(), job.rows - top);
  Vec sums[6] = {};
  for_vectors(rows * job.columns, [&](Index at, int lanes) INLINED { sums[0] += magnitude(elements.gradient(top * job.columns + at, lanes)); });
  auto watch = [&](Index row, Index length) INLINED {
    const Index watched = job.first_watched(row), begin = row * job.columns + watched;
    const MomentumRow momenta = elements.known(job.momentum_row(row, 0));
    for_vectors(length, [&](Index column, int lanes) INLINED {
      const Index at = begin + column;
      const Vec grad = elements.gradient(at, lanes);
      sums[1] += keep(grad == 0 ? splat(1) : Vec{}, lanes);
      sums[2] += grad * load(job.trace + job.own_row(row) * job.sample + column, lanes);
      if (!job.momentum) return;
      const Vec momentum = momenta.read(watched + column, lanes), param = moderate(elements.parameter(at, lanes));
      sums[3] += grad * momentum;
      sums[4] += momentum * momentum;
      sums[5] += param * param;
    });
  };
  if (job.columns == 1 && !job.is_listed()) watch(top, rows);
  else for (Index row = top; row < top + rows; ++row) watch(row, job.sample);
  return {total(sums[0]), total(sums[1]), total(sums[2]), total(sums[3]), total(sums[4]), total(sums[5])};
}

// One row of a tile of a table or a tall matrix.
struct Row {
  float* place;
  float weighted, scale;
  bool is_active;

  INLINE Row(const Job& job, Index row, Index column_block) : place(job.row_squares + job.own_row(row) * job.column_blocks + column_block) {
    const int length = job.right.length(column_block);
    const float grad_scale = job.controls->scale;
    Vec squares = {}, sizes = {};
    for_vectors(length, [&](Index column, int lanes) INLINED {
      const Vec grad = grad_scale * job.gradient(row * job.columns + column_block * job.right.block + column, lanes);
      squares += grad * grad;
      sizes += magnitude(grad);
    });
    const float square = total(squares) / length;
    is_active = total(sizes) > 0;
    weighted = *place + job.controls->weight * square;
    scale = 1 / std::sqrt(std::max(weighted * job.controls->inverse_total_weight, square / (kMostBoost * kMostBoost)) + 1e-20f);
  }
};

// Takes the gradient into one block of the left factor's second moments, or of the right one's.
inline void accumulate_block(const Job& job, bool is_left, Index block, float rate, Workspace& space) {
  accumulate_block(job.left, job.right, is_left, block, rate, space, [&](Tile& out, Index row_block, Index column_block) {
    const Index corner = job.corner(row_block, column_block);
    for (int row = 0; row < job.left.length(row_block); ++row) {
      const float own = job.row_squares ? Row(job, row_block * job.left.block + row, column_block).scale : 1;
      const float scale = job.controls->scale;
      for_vectors(job.right.length(column_block), [&](Index column, int lanes) INLINED {
        store(&out.at[row][column], own * (scale * job.gradient(corner + row * job.columns + column, lanes)));
      });
    }
  });
}

// Moves one row of a tile, and adds it to the trace. Gives its sum towards the descent.
template <class Own, class Direction, class Momentum>
INLINE Vec move_row(const Job& job, const Own& elements, Index row, Index column_block, Direction direction_at, Momentum momentum_at) {
  const float weight = job.controls->weight * job.controls->step;
  const Index own = job.own_row(row), begin = own * job.columns + column_block * job.right.block;
  for_vectors(job.right.length(column_block), [&](Index column, int lanes) INLINED {
    elements.descend(begin + column, lanes, direction_at(column, lanes));
  });
  Vec descent = {};
  if (column_block > 0) return descent;
  const Index watched = job.first_watched(row);
  for_vectors(job.sample, [&](Index column, int lanes) INLINED {
    float* const trace = job.trace + own * job.sample + column;
    const Vec direction = direction_at(watched + column, lanes);
    store(trace, load(trace, lanes) + weight * direction, lanes);
    descent += direction * momentum_at(watched + column, lanes);
  });
  return descent;
}

inline float step_table(const Job& job, Index row_block, Index column_block) {
  const Controls controls = *job.controls;
  const auto elements = job.elements();
  Vec descent = {};
  for (Index row = row_block * job.left.block, end = row + job.left.length(row_block); row < end; ++row) {
    const Row own(job, row, column_block);
    if (!own.is_active && controls.table_decay == 0 && controls.decay == 0 && job.shrink == 0) continue;
    *own.place = own.weighted;
    const Index begin = row * job.columns + column_block * job.right.block;
    auto grad = [&](Index column, int lanes) INLINED { return controls.scale * job.gradient(begin + column, lanes); };
    auto direction = [&](Index column, int lanes) INLINED { return own.scale * grad(column, lanes); };
    descent += move_row(job, elements, row, column_block, direction, grad);
  }
  return total(descent);
}

template <bool kFloat32s>
float step_tile(const Job& shared, Index row_block, Index column_block, Workspace& space) {
  const Job job = shared;
  const Elements<kFloat32s> elements = job.elements<kFloat32s>();
  const Controls controls = *job.controls;
  Tile &ahead = space.tiles[0], &root = space.tiles[1], &half = space.tiles[2];
  const int rows = job.left.length(row_block), columns = job.right.length(column_block);
  const Index corner = job.corner(row_block, column_block), top = row_block * job.left.block, seed = momentum_seed(job.count);
  bool is_active[Tile::kSide];
  Vec sizes = {}, least = splat(1);
  for (int row = 0; row < rows; ++row) {
    float row_scale = 1;
    is_active[row] = true;
    if (job.row_squares) {
      const Row own(job, top + row, column_block);
      *own.place = own.weighted, row_scale = own.scale, is_active[row] = own.is_active;
    }
    const MomentumRow momenta = elements.known(job.momentum_row(top + row, column_block));
    alignas(64) float stepped[Tile::kSide];
    for_vectors(columns, [&](Index column, int lanes) INLINED {
      const Vec grad = controls.scale * elements.gradient(corner + row * job.columns + column, lanes), old = momenta.read(column, lanes);
      const Vec momentum = old + controls.momentum_rate * (grad - old), size = magnitude(grad);
      store(stepped + column, momentum);
      store(&ahead.at[row][column], row_scale * (momentum + controls.lookahead * (grad - momentum)));
      elements.known(job.param).prefetch(job.first + corner + row * job.columns + column);
      sizes += size;
      least = size + (splat(1) - keep(splat(1), lanes)) < least ? size : least;
    });
    momenta.write(stepped, columns, seed);
  }
  job.right.read(root, job.right.roots, column_block);
  multiply(half, ahead, root, rows, columns, columns);
  if (job.left.roots) job.left.read(root, job.left.roots, row_block), multiply(ahead, root, half, rows, rows, columns);
  const Tile& whitened = job.left.roots ? ahead : half;
  Vec squares[4] = {}, descent = {};
  for_tile(rows, columns, [&](int row, Index column, int lanes) INLINED {
    const Vec entry = keep(load(&whitened.at[row][column]), lanes);
    squares[row % 4] += entry * entry;
  });
  const float normaliser = 1 / std::sqrt(total(squares[0] + squares[1] + squares[2] + squares[3]) / (rows * columns) + 1e-30f);
  const bool has_gradient = total(sizes) > 0, has_masked_entries = largest(-least) == 0;
  for (int row = 0; row < rows; ++row) {
    const float scale = has_gradient && is_active[row] ? normaliser : 0;
    const MomentumRow momenta = elements.known(job.momentum_row(top + row, column_block));
    auto momentum = [&](Index column, int lanes) INLINED { return momenta.read(column, lanes); };
    alignas(64) float directions[Tile::kSide];
    for_vectors(columns, [&](Index column, int lanes) INLINED {
      const Index at = corner + row * job.columns + column;
      Vec entry = clip(scale * load(&whitened.at[row][column]), kClip);
      if (has_masked_entries) {
        const Vec coasting = elements.parameter(at, lanes) == 0 ? Vec{} : kMostCoasting * magnitude(momentum(column, lanes));
        const Vec bound = controls.scale * elements.gradient(at, lanes) == 0 ? coasting : splat(kClip);
        entry = entry > bound ? bound : entry < -bound ? -bound : entry;
      }
      store(directions + column, entry);
    });
    auto direction = [&](Index column, int lanes) INLINED { return load(directions + column, lanes); };
    descent += move_row(job, elements, top + row, column_block, direction, momentum);
  }
  return total(descent);
}

inline float step_vector(const Job& job, Index chunk) {
  const Controls controls = *job.controls;
  const auto elements = job.elements();
  float* const momenta = (float*)job.momentum;
  Vec descent = {};
  for_vectors(std::min(kChunk, job.rows - chunk * kChunk), [&](Index offset, int lanes) INLINED {
    const Index at = chunk * kChunk + offset;
    const Vec grad = controls.scale * job.gradient(at, lanes);
    Vec momentum = load(momenta + at, lanes), squares = load(job.row_squares + at, lanes);
    momentum += controls.momentum_rate * (grad - momentum);
    squares += controls.moments_rate * (grad * grad - squares);
    const Vec direction = (momentum + controls.lookahead * (grad - momentum)) * inverse_root(squares + controls.damping);
    store(momenta + at, momentum, lanes);
    store(job.row_squares + at, squares, lanes);
    store(job.trace + at, load(job.trace + at, lanes) + controls.weight * controls.step * direction, lanes);
    elements.descend(at, lanes, direction);
    descent += direction * momentum;
  });
  return total(descent);
}

}  // namespace helm
