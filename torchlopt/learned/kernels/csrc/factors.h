// Stepping a job's factored second moments, and tabulating what the elements read of them.
#pragma once
#include "features.h"

// R is averaged over the longest axis, and C over the other.
INLINE bool is_r(const Job& job, const Side& side) {
  return (&side == &job.over_x) == (job.shape->factoring == kLongestIsX);
}

// Where a side's averages stand among the twelve side inputs. Their inverse roots stand 6 further on.
INLINE int side_input(const Job& job, const Side& side) { return is_r(job, side) ? 0 : 3; }

inline void advance_side(const Job& job, const Side& side, const float* sums, Index whole, Index local, double* moments) {
  for (int k = 0; k < 3; ++k) {
    double squares[2] = {};
    for (Index piece = 0; piece < side.size; piece += kSmallTile) {
      Vec of_average = {}, of_root = {};
      for_vectors(std::min(kSmallTile, side.size - piece), [&](Index offset, int count) INLINED {
        const Index at = k * side.size + piece + offset;
        const Vec mean = load(sums + piece + offset, count) / float(whole) + 1e-30f;
        const Vec before = load(side.average + at, count);
        const Vec average = keep(moving_average<true>(before, side.average + at, mean, job.decay[4 + k], count), count);
        const Vec root = keep(inverse_root(average + 1e-8f), count);
        store(side.inverse_root + at, root, count);
        store(side.factor + at, safe_inverse_root(average), count);
        of_average += average * average;
        of_root += root * root;
      });
      squares[0] += total(of_average);
      squares[1] += total(of_root);
    }
    // Each entry stands for `local` elements.
    moments[side_input(job, side) + k] = local ? squares[0] * local : 0;
    moments[side_input(job, side) + 6 + k] = local ? squares[1] * local : 0;
  }
}

// The entries of a side, for one decay and slab: `length` periods of `inner`, `stride` apart.
struct Line {
  Index start, length, stride;
};

INLINE Line line_of(const Job& job, const Side& side, int k, Index slab) {
  const TensorArguments& t = *job.shape;
  if (&side == &job.over_x) return {k * side.size + slab * job.columns, t.y, t.inner};
  return {k * side.size + job.row_number(slab, 0) * t.inner, t.x, t.middle * t.inner};
}

// R's share of F is taken relative to its mean. C has the same mean, which serves when R is spread over shards.
inline void rescale_factor_of_r(const Job& job) {
  const TensorArguments& t = *job.shape;
  const bool longest_is_x = t.factoring == kLongestIsX, r_is_whole = longest_is_x ? t.y == t.whole_y : t.x == t.whole_x;
  const Side& r = longest_is_x ? job.over_x : job.over_y;
  const Side& source = longest_is_x == r_is_whole ? job.over_x : job.over_y;
  for (int k = 0; k < 3; ++k) {
    for (Index slab = 0; slab < t.outer * t.middle; ++slab) {
      const Line from = line_of(job, source, k, slab), to = line_of(job, r, k, slab);
      for (Index position = 0; position < t.inner; ++position) {
        double sum = 0;
        for (Index i = 0; i < from.length; ++i) sum += source.average[from.start + i * from.stride + position];
        const float scale = 1.0f / (float(sum / from.length) + 1e-9f);
        for (Index i = 0, at = to.start + position; i < to.length; ++i, at += to.stride) r.factor[at] = r.average[at] * scale;
      }
    }
  }
  for_vectors(3 * r.size, [&](Index at, int count) INLINED {
    store(r.factor + at, safe_inverse_root(load(r.factor + at, count)), count);
  });
}

inline void advance_factors(const Job& job, double* side_moments) {
  const TensorArguments& t = *job.shape;
  advance_side(job, job.over_x, job.sums, t.whole_x, t.x, side_moments);
  advance_side(job, job.over_y, job.sums + job.over_x.size, t.whole_y, t.y, side_moments);
  if (job.size) rescale_factor_of_r(job);
}
