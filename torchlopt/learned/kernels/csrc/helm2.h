// One step of Helm2, for all tensors and particles. Partial sums are added in order, so threads change no bit.
#pragma once
#include "helm2_tiles.h"
#include "threads.h"

namespace helm2 {

class Step {
 public:
  // For the particles from `first` up to `end`.
  Step(const Call& call, Index threads, Index first, Index end) : call_(call), first_(first), end_(end) {
    // The jobs point into it.
    tensors_.reserve((end - first) * call.tensor_count);
    for (Index particle = first; particle < end; ++particle) {
      for (Index number = 0; number < call.tensor_count; ++number) {
        const TensorRecord& record = call.tensors[number];
        const Steered& tensor = tensors_.emplace_back(Steered{&record, reinterpret_cast<Signals*>(record.signals) + particle});
        first_jobs_.push_back(jobs_.size());
        for (Index matrix = 0; matrix < record.matrices; ++matrix) {
          void *const param = call.addresses[number], *const grad = call.addresses[call.tensor_count + number];
          const Job& job = jobs_.emplace_back(tensor, param, grad, particle, matrix, call.counts[particle]);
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
    const bool finite = measure_all();
    if (!finite && call_.only_if_finite) return false;
    for (Index particle = first_; particle < end_; ++particle) {
      Steered* const begin = &tensors_[(particle - first_) * call_.tensor_count];
      steer(call_, particle, begin, begin + call_.tensor_count);
    }
    advance_factors();
    move();
    for (Index particle = first_; particle < end_; ++particle) ++call_.counts[particle];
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

  // Over a tensor's rows.
  double mean(const Numbering& tasks, std::size_t tensor, int which, Index columns) const {
    double sum = 0;
    for (Index task = tasks.first[first_jobs_[tensor]]; task < tasks.first[first_jobs_[tensor + 1]]; ++task) sum += sums_[task][which];
    return sum / (tensors_[tensor].record->matrices * tensors_[tensor].record->rows * columns);
  }

  bool measure_all() {
    for_each(chunks_, [](const Job& job, Index chunk, Workspace&) { return measure(job, chunk); });
    bool finite = true;
    for (std::size_t number = 0; number < tensors_.size(); ++number) {
      const TensorRecord& record = *tensors_[number].record;
      auto own = [&](int which) { return float(mean(chunks_, number, which, which ? record.sample : record.columns)); };
      tensors_[number].means = {own(0), record.listed_count < 0 ? own(1) : 2, own(2), own(3), own(4), own(5)};
      finite &= double(tensors_[number].means.grad_size) * record.matrices * record.rows * record.columns < 0x1p64;
    }
    return finite;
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
    for_each(blocks_where([](const Job& job) { return factors_rate(*job.steered) > 0; }), [](const Job& job, Index block, Workspace& space) {
      const bool is_left = block < left_blocks(job);
      accumulate_block(job, is_left, is_left ? block : block - left_blocks(job), factors_rate(*job.steered), space);
    });
    const Numbering due = blocks_where([](Job& job) {
      if (!is_refresh_due(*job.steered->signals)) return false;
      if (job.left.moments) job.left.measure();
      job.right.measure();
      return true;
    });
    for_each(due, [](const Job& job, Index block, Workspace& space) {
      const bool is_left = block < left_blocks(job);
      helm::refresh_block(is_left ? job.left : job.right, is_left ? block : block - left_blocks(job), job.steered->controls.damping, space);
    });
  }

  void move() {
    for_each(tiles_, [](const Job& job, Index tile, Workspace& space) {
      if (job.kind() == kVector) return Sums{step_vector(job, tile)};
      const Index row_block = tile / job.right.blocks(), column_block = tile % job.right.blocks();
      const bool is_table = job.kind() == kTable || (job.kind() == kTall && job.steered->signals->is_table > 0);
      return Sums{is_table ? step_table(job, row_block, column_block) : step_tile(job, row_block, column_block, space)};
    });
    for (std::size_t number = 0; number < tensors_.size(); ++number) {
      after_step(tensors_[number], mean(tiles_, number, 0, tensors_[number].record->sample));
    }
  }

  const Call call_;
  const Index first_, end_;
  std::vector<Steered> tensors_;
  std::vector<Job> jobs_;
  std::vector<Index> first_jobs_;
  Numbering chunks_, tiles_;
  Index threads_;
  Workspace* spaces_;
  std::vector<Sums> sums_;
};

}  // namespace helm2
