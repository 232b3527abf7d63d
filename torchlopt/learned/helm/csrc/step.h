// One step of Helm, for all tensors and particles. Partial sums are added in order, so threads change no bit.
#pragma once
#include <new>

#include "../../kernels/csrc/threads.h"
#include "program.h"
#include "tiles.h"

namespace helm {

class Step {
 public:
  // For the particles from `first` up to `end`.
  Step(const Call& call, Index threads, Index first, Index end) : call_(call), first_(first), end_(end) {
    for (Index particle = first; particle < end; ++particle) {
      for (Index number = 0; number < call.tensor_count; ++number) {
        const TensorRecord& record = call.tensors[number];
        const auto controls = reinterpret_cast<const Controls*>(row(first_jobs_.size(), kControls));
        first_jobs_.push_back(jobs_.size());
        for (Index matrix = 0; matrix < record.matrices; ++matrix) {
          void *const param = call.addresses[number], *const grad = call.addresses[call.tensor_count + number];
          const Job& job = jobs_.emplace_back(record, controls, param, grad, particle, matrix, call.counts[particle]);
          chunks_.add(job.chunks(), job.size());
          tiles_.add(record.kind == kVector ? job.chunks() : job.left.blocks() * job.right.blocks(), job.size());
        }
      }
    }
    first_jobs_.push_back(jobs_.size());
    threads_ = std::clamp<Index>(chunks_.elements_before.back() / kChunk, 1, threads);
    spaces_ = workspaces(threads_);
    sums_.resize(std::max(chunks_.total(), tiles_.total()));
  }

  // Returns whether the gradients were finite.
  bool run() {
    const FlushDenormals flush;
    static thread_local std::vector<float> values;
    for_each(chunks_, [](const Job& job, Index chunk, Workspace&) { return job.has_only_float32s() ? measure<true>(job, chunk) : measure<false>(job, chunk); });
    add_up(chunks_, kSums, kSumCount);
    for (Index particle = first_; particle < end_; ++particle) run_program(call_, call_.steer, call_.steer_length, particle, values);
    const bool finite = std::all_of(jobs_.begin(), jobs_.end(), [](const Job& job) { return job.controls->is_finite > 0; });
    if (!finite && call_.only_if_finite) return false;
    advance_factors();
    move();
    add_up(tiles_, kDescent, 1);
    for (Index particle = first_; particle < end_; ++particle) {
      run_program(call_, call_.after_step, call_.after_step_length, particle, values);
      ++call_.counts[particle];
    }
    return finite;
  }

 private:
  // They outlive the step, since clearing new ones would take as long as a small model's step.
  static Workspace* workspaces(Index count) {
    static thread_local std::vector<Workspace> kept;
    if (Index(kept.size()) < count) kept.resize(count);
    return kept.data();
  }

  // Calls body(job, task within the job, workspace), and keeps the sums that it returns.
  template <class Body>
  void for_each(const Numbering& tasks, Body body) {
    run_tasks(call_.run_on_team, threads_, tasks, kForwards, [&](Index task, Index thread) {
      const Index number = tasks.job_of(task);
      if constexpr (std::is_void_v<decltype(body(jobs_[0], task, *spaces_))>) body(jobs_[number], task - tasks.first[number], spaces_[thread]);
      else sums_[task] = body(jobs_[number], task - tasks.first[number], spaces_[thread]);
    });
  }

  // `tensor` counts through this step's particles.
  float* row(Index tensor, Table table) const { return call_.rows[(first_ * call_.tensor_count + tensor) * call_.table_count + table]; }

  // Writes each tensor's totals of its tasks' first sums to its row.
  void add_up(const Numbering& tasks, Table table, int count) const {
    for (std::size_t tensor = 0; tensor + 1 < first_jobs_.size(); ++tensor) {
      for (int which = 0; which < count; ++which) {
        double sum = 0;
        for (Index task = tasks.first[first_jobs_[tensor]]; task < tasks.first[first_jobs_[tensor + 1]]; ++task) sum += sums_[task][which];
        row(tensor, table)[which] = sum;
      }
    }
  }

  static Index left_blocks(const Job& job) { return job.left.moments ? job.left.blocks() : 0; }

  template <class IsDue>
  Numbering blocks_where(IsDue is_due) {
    Numbering due;
    for (Job& job : jobs_) {
      const bool counts = job.right.moments && is_due(job);
      due.add(counts ? left_blocks(job) + job.right.blocks() : 0, counts ? job.size() : 0);
    }
    return due;
  }

  void advance_factors() {
    for_each(blocks_where([](const Job& job) { return job.controls->factors_rate > 0; }), [](const Job& job, Index block, Workspace& space) {
      const bool is_left = block < left_blocks(job);
      accumulate_block(job, is_left, is_left ? block : block - left_blocks(job), job.controls->factors_rate, space);
    });
    const Numbering due = blocks_where([](Job& job) {
      if (job.controls->refreshes_roots == 0) return false;
      if (job.left.moments) job.left.measure();
      job.right.measure();
      return true;
    });
    for_each(due, [](const Job& job, Index block, Workspace& space) {
      const bool is_left = block < left_blocks(job);
      refresh_block(is_left ? job.left : job.right, is_left ? block : block - left_blocks(job), job.controls->damping, space);
    });
  }

  void move() {
    for_each(tiles_, [](const Job& job, Index tile, Workspace& space) {
      if (job.kind() == kVector) return Sums{step_vector(job, tile)};
      const Index row_block = tile / job.right.blocks(), column_block = tile % job.right.blocks();
      const bool is_table = job.kind() == kTable || (job.kind() == kTall && job.controls->is_table > 0);
      if (is_table) return Sums{step_table(job, row_block, column_block)};
      return Sums{(job.has_only_float32s() ? step_tile<true> : step_tile<false>)(job, row_block, column_block, space)};
    });
  }

  const Call call_;
  const Index first_, end_;
  std::vector<Job> jobs_;
  std::vector<Index> first_jobs_;
  Numbering chunks_, tiles_;
  Index threads_;
  Workspace* spaces_;
  std::vector<Sums> sums_;
};

// Returns whether the gradients were finite. Where it can, a thread takes one particle through all the passes,
// and so finds it in its own cache.
inline bool step(const Call& call, Index threads) {
  const bool shares_evenly = call.particles % threads == 0 || call.particles >= 4 * threads;
  if (call.only_if_finite || call.particles == 1 || !shares_evenly) return Step(call, threads, 0, call.particles).run();
  Numbering particles;
  particles.add(call.particles, call.particles);
  std::atomic<bool> finite{true}, has_memory{true};
  run_tasks(call.run_on_team, threads, particles, kForwards, [&](Index particle, Index) {
    try {
      if (!Step(call, 1, particle, particle + 1).run()) finite = false;
    } catch (const std::bad_alloc&) {
      has_memory = false;
    }
  });
  if (!has_memory) throw std::bad_alloc();
  return finite;
}

}  // namespace helm
