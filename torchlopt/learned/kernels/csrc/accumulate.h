// Second pass: step the accumulators, and sum each input's square for its normaliser.
#pragma once
#include "factors.h"
#include "threads.h"

// Sums over the accumulators as they were before this step. They are taken about the tile's first
// element, since a variance would otherwise drown in the rounding of a large mean.
class Summary {
 public:
  Summary(const Job& job, Index first) {
    for (int k = 0; k < kSummarised; ++k) {
      arrays_[k] = k < 3 ? job.momentum + k * job.size : job.rms;
      origins_[k] = arrays_[k][first];
    }
  }

  INLINE void add(Index at, int count, Vec* sums) const {
    UNROLL for (int k = 0; k < kSummarised; ++k) {
      const Vec offset = keep(load(arrays_[k] + at, count) - origins_[k], count);
      sums[k] += offset;
      sums[kSummarised + k] += offset * offset;
    }
  }

  void write(const Vec* sums, Index elements, double* out) const {
    for (int k = 0; k < kSummarised; ++k) {
      const double origin = origins_[k], sum = total(sums[k]);
      out[k] = sum + elements * origin;
      out[kSummarised + k] = total(sums[kSummarised + k]) + origin * (2 * sum + elements * origin);
    }
  }

 private:
  const float* arrays_[kSummarised];
  float origins_[kSummarised];
};

struct NoSummary {
  NoSummary(const Job&, Index) {}
  void add(Index, int, Vec*) const {}
  void write(const Vec*, Index, double*) const {}
};

template <class Features, bool kSummarises>
void accumulate_tile(const Job job, const Tile tile, double* moments) {
  constexpr int kSums = Features::kCount + (kSummarises ? 2 * kSummarised : 0);
  const Index first = job.row_number(tile.first_slab, tile.first_row) * job.columns + tile.first_column;
  const std::conditional_t<kSummarises, Summary, NoSummary> summary(job, first);
  const RowPattern pattern(job, tile);
  RowFactors row_factors;
  Vec tile_sums[kSums] = {};
  for (Index slab = tile.first_slab; slab < tile.end_slab; ++slab) {
    for (Index row = tile.first_row; row < tile.end_row; ++row) {
      const Index row_number = job.row_number(slab, row), start = row_number * job.columns + tile.first_column;
      if (Features::kFactored) row_factors.start(job, pattern, slab * job.columns + tile.first_column, row_number);
      Vec sums[kSums] = {};
      Index phase = 0;
      for_vectors(tile.width, [&](Index column, int count) INLINED {
        Vec factors[3] = {}, inputs[Features::kCount];
        if (Features::kFactored) row_factors.read(column, phase, count, factors);
        prefetch<Features>(job, start + column + 512);
        phase = pattern.next(phase);
        summary.add(start + column, count, sums + Features::kCount);
        Features::template compute<true>(job, start + column, count, factors, inputs);
        UNROLL for (int i = 0; i < Features::kCount; ++i) sums[i] += inputs[i] * inputs[i];
      });
      UNROLL for (int i = 0; i < kSums; ++i) tile_sums[i] += sums[i];
    }
  }
  for (int i = 0; i < Features::kCount; ++i) moments[i] = total(tile_sums[i]);
  const Index elements = (tile.end_slab - tile.first_slab) * (tile.end_row - tile.first_row) * tile.width;
  moments[kMostInputs] = elements;
  summary.write(tile_sums + Features::kCount, elements, moments + kMostInputs + 1);
}

inline void accumulate(const Plan& plan) {
  const Call& call = plan.call;
  std::vector<double> partials(plan.tiles.total() * kMoments);
  std::fill_n(call.moments, plan.jobs.size() * kMoments, 0.0);
  run_tasks(call.run_on_team, plan.threads, plan.whole_jobs, kForwards, [&](Index number, Index) {
    const Job& job = plan.jobs[number];
    if (!job.factored()) return;
    with_features(call.features, job, [&](auto features) {
      advance_factors(job, call.moments + number * kMoments + features.kCount);
    });
  });
  run_tasks(call.run_on_team, plan.threads, plan.tiles, kForwards, [&](Index task, Index) {
    const Index number = plan.tiles.job_of(task);
    const Job& job = plan.jobs[number];
    with_features(call.features, job, [&](auto features) {
      using Features = decltype(features);
      const auto run = call.summarise ? accumulate_tile<Features, Features::kSummarises> : accumulate_tile<Features, false>;
      run(job, job.tile(task - plan.tiles.first[number]), &partials[task * kMoments]);
    });
  });
  for (std::size_t job = 0; job < plan.jobs.size(); ++job) {
    for (Index tile = plan.tiles.first[job]; tile < plan.tiles.first[job + 1]; ++tile) {
      for (int i = 0; i < kMoments; ++i) call.moments[job * kMoments + i] += partials[tile * kMoments + i];
    }
  }
}
