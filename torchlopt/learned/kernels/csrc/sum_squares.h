// First pass: the squared gradient, summed over each factored axis. It changes no state.
#pragma once
#include "plan.h"
#include "threads.h"

// Adds one row to the sums over x (if any), and returns the row's sum before clipping.
INLINE double sum_row(const Job& job, Index start, float* over_x, bool first, double* clipped_total) {
  double raw_total = 0;
  *clipped_total = 0;
  // In pieces, since a float32 sum of a million terms drifts.
  for (Index piece = 0; piece < job.columns; piece += kSmallTile) {
    Vec raw = {}, clipped = {};
    for_vectors(std::min(kSmallTile, job.columns - piece), [&](Index at, int count) INLINED {
      const Vec g = job.grad.read(start + piece + at, count), square = g * g;
      raw += square;
      if (!over_x) return;
      const Vec limited = at_most(square, job.grad_clip * job.grad_clip);
      clipped += limited;
      store(over_x + piece + at, first ? limited : limited + load(over_x + piece + at, count), count);
    });
    raw_total += total(raw);
    *clipped_total += total(clipped);
  }
  return raw_total;
}

INLINE void sum_row_by_period(const Job& job, Index start, float* over_y) {
  const Index inner = job.shape->inner;
  for_vectors(inner, [&](Index at, int count) INLINED {
    Vec sum = {};
    for (Index y = 0; y < job.shape->y; ++y) {
      const Vec g = clip(job.grad.read(start + y * inner + at, count), job.grad_clip);
      sum += g * g;
    }
    store(over_y + at, sum, count);
  });
}

inline double sum_strip(const Job job, Index number) {
  const Tile strip = job.strip(number);
  const Index inner = job.shape->inner;
  double sum = 0, row_sum;
  for (Index slab = strip.first_slab; slab < strip.end_slab; ++slab) {
    for (Index row = strip.first_row; row < strip.end_row; ++row) {
      const Index row_number = job.row_number(slab, row), start = row_number * job.columns;
      if (!job.factored()) {
        sum += sum_row(job, start, nullptr, false, &row_sum);
        continue;
      }
      float* over_x = job.column_partials + number % job.row_cut.count * job.over_x.size + slab * job.columns;
      float* over_y = job.sums + job.over_x.size + row_number * inner;
      sum += sum_row(job, start, over_x, row == strip.first_row, &row_sum);
      if (inner == 1) *over_y = float(row_sum);
      else sum_row_by_period(job, start, over_y);
    }
  }
  return sum;
}

inline void join_strips(const Job& job) {
  if (!job.factored()) return;
  std::fill_n(job.sums, job.size ? job.over_x.size : job.over_x.size + job.over_y.size, 0.0f);
  for (Index part = 0; part < job.row_cut.count; ++part) {
    const float* partial = job.column_partials + part * job.over_x.size;
    for_vectors(job.over_x.size, [&](Index at, int count) INLINED {
      store(job.sums + at, load(job.sums + at, count) + load(partial + at, count), count);
    });
  }
}

// Returns whether every gradient's sum of squares is finite in float32.
inline bool sum_squares(const Plan& plan) {
  std::vector<double> strip_sums(plan.strips.total());
  std::atomic<bool> finite{true};
  run_tasks(plan.call.run_on_team, plan.threads, plan.strips, kBackwards, [&](Index task, Index) {
    const Index job = plan.strips.job_of(task);
    strip_sums[task] = sum_strip(plan.jobs[job], task - plan.strips.first[job]);
  });
  run_tasks(plan.call.run_on_team, plan.threads, plan.whole_jobs, kForwards, [&](Index job, Index) {
    join_strips(plan.jobs[job]);
    double sum = 0;
    for (Index strip = plan.strips.first[job]; strip < plan.strips.first[job + 1]; ++strip) sum += strip_sums[strip];
    if (!(sum <= 3.4e38)) finite = false;
  });
  return finite;
}
