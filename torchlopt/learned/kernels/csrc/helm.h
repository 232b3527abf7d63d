// One step of Helm, for all tensors and particles. Partial sums are added in order, so threads change no bit.
#pragma once
#include <array>
#include <limits>
#include <new>

#include "helm_whitening.h"
#include "threads.h"

namespace helm {

class Step {
 public:
  // For the particles from `first` up to `end`.
  Step(const HelmCall& call, Index threads, Index first, Index end) : call_(call), first_(first), end_(end) {
    jobs_.reserve((end - first) * call.tensor_count);
    for (Index particle = first; particle < end; ++particle) {
      for (Index tensor = 0; tensor < call.tensor_count; ++tensor) {
        const Job& job = jobs_.emplace_back(call.tensors[tensor], call.addresses[tensor], call.addresses[call.tensor_count + tensor], particle);
        const Index chunks = (job.size() + kChunk - 1) / kChunk;
        chunks_.add(chunks, job.size());
        tiles_.add(job.is_vector() ? chunks : job.left.blocks() * job.right.blocks(), job.size());
        blocks_.add(job.is_vector() ? 0 : job.left.blocks() + job.right.blocks(), job.is_vector() ? 0 : job.size());
      }
    }
    threads_ = std::clamp<Index>(chunks_.elements_before.back() / kElementsPerThread, 1, threads);
    spaces_.resize(threads_);
    sums_.resize(std::max(chunks_.total(), tiles_.total()));
  }

  // Returns whether the gradients were finite.
  bool run() {
    const FlushDenormals flush;
    const bool finite = measure();
    if (!finite && call_.only_if_finite) return false;
    for (Index particle = first_; particle < end_; ++particle) steer(particle);
    advance_factors();
    whiten();
    apply();
    for (Index particle = first_; particle < end_; ++particle) ++call_.counts[particle];
    return finite;
  }

 private:
  static constexpr Index kChunk = kTile * kTile, kElementsPerThread = 8192, kRefreshEvery = 10;
  static constexpr float kClip = 5, kExtreme = 0x1p40f;
  using Sums = std::array<float, 4>;

  // Calls body(job's number, task within the job, workspace), and keeps the sums that it returns.
  template <class Body>
  void for_each(const Numbering& tasks, Body body) {
    run_tasks(call_.run_on_team, threads_, tasks, kForwards, [&](Index task, Index thread) {
      const Index number = tasks.job_of(task);
      if constexpr (std::is_void_v<decltype(body(number, task, spaces_[thread]))>) body(number, task - tasks.first[number], spaces_[thread]);
      else sums_[task] = body(number, task - tasks.first[number], spaces_[thread]);
    });
  }

  double mean(const Numbering& tasks, Index number, int which) const {
    double sum = 0;
    for (Index task = tasks.first[number]; task < tasks.first[number + 1]; ++task) sum += sums_[task][which];
    return sum / jobs_[number].size();
  }

  static INLINE Vec moderate(Vec param) { return (Vec)((Bits)param & 0x7fffffff) < kExtreme ? param : Vec{}; }
  static Index chunk_length(const Job& job, Index chunk) { return std::min(kChunk, job.size() - chunk * kChunk); }
  Index job_count() const { return jobs_.size(); }

  bool measure() {
    for_each(chunks_, [&](Index number, Index chunk, Workspace&) {
      const Job& job = jobs_[number];
      Vec sums[4] = {};
      for_vectors(chunk_length(job, chunk), [&](Index offset, int count) INLINED {
        const Index at = chunk * kChunk + offset;
        const Vec grad = job.grad.read(at, count), param = moderate(job.param.read(at, count));
        sums[0] += grad * grad;
        sums[1] += param * param;
        sums[2] += grad * load(job.momentum + at, count);
        sums[3] += grad * load(job.direction + at, count);
      });
      return Sums{total(sums[0]), total(sums[1]), total(sums[2]), total(sums[3])};
    });
    bool finite = true;
    for (Index number = 0; number < job_count(); ++number) {
      auto own = [&](int which) { return float(mean(chunks_, number, which)); };
      jobs_[number].means = {own(0), own(1), own(2), own(3)};
      finite &= mean(chunks_, number, 0) * jobs_[number].size() <= std::numeric_limits<float>::max();
    }
    return finite;
  }

  void steer(Index particle) {
    Job *const begin = &jobs_[(particle - first_) * call_.tensor_count], *const end = begin + call_.tensor_count;
    const float num_steps = call_.num_steps[particle];
    float pooled[kPooled] = {};
    for (Job* job = begin; job != end; ++job) {
      observe(*job->signals, job->means, num_steps);
      job->grad_scale = 1 / std::sqrt(job->signals->grad_square + kTiny);
      job->inputs = Inputs(*job->signals, job->means, job->rows, job->columns, call_.counts[particle], num_steps);
      for (int input = 0; input < kPooled; ++input) pooled[input] += job->inputs.values[input] / call_.tensor_count;
    }
    const float* const weights = call_.weights + particle * weight_count(call_.hidden_size, kInputs, kOutputs);
    for (Job* job = begin; job != end; ++job) {
      std::copy_n(pooled, kPooled, job->inputs.values + kPooled);
      job->controls = decide(weights, call_.hidden_size, job->inputs, job->signals->age, num_steps);
    }
  }

  void advance_factors() {
    for_each(blocks_, [&](Index number, Index block, Workspace& space) {
      const Job& job = jobs_[number];
      const bool is_left = block < job.left.blocks();
      accumulate_block(job, is_left, is_left ? block : block - job.left.blocks(), space);
    });
    Numbering due;
    for (Index number = 0; number < job_count(); ++number) {
      Job& job = jobs_[number];
      const bool is_time = job.signals->age < kRefreshEvery || call_.counts[first_ + number / call_.tensor_count] % kRefreshEvery == 0;
      const Index blocks = is_time ? blocks_.first[number + 1] - blocks_.first[number] : 0;
      if (blocks) job.left.measure(), job.right.measure();
      due.add(blocks, blocks);
    }
    for_each(due, [&](Index number, Index block, Workspace& space) {
      const Job& job = jobs_[number];
      const bool is_left = block < job.left.blocks();
      refresh_block(is_left ? job.left : job.right, is_left ? block : block - job.left.blocks(), job.controls.damping, space);
    });
  }

  void whiten() {
    for_each(tiles_, [&](Index number, Index tile, Workspace& space) {
      const Job& job = jobs_[number];
      const Squares squares = job.is_vector() ? whiten_elements(job, tile * kChunk, chunk_length(job, tile))
                                              : whiten_tile(job, tile / job.right.blocks(), tile % job.right.blocks(), space);
      return Sums{squares.momentum, squares.direction};
    });
    for (Index number = 0; number < job_count(); ++number) {
      jobs_[number].momentum_square = mean(tiles_, number, 0);
      jobs_[number].direction_scale = 1 / std::sqrt(mean(tiles_, number, 1) + 1e-20);
    }
  }

  void apply() {
    for_each(chunks_, [&](Index number, Index chunk, Workspace&) {
      const Job& job = jobs_[number];
      const double* const step_size = call_.tensors[number % call_.tensor_count].step_size;
      const double lr = step_size[0], weight_decay = step_size[1];
      const Index steps_taken = call_.counts[first_ + number / call_.tensor_count];
      const float step = lr * job.controls.step * job.momentum_square / (job.momentum_square + 1e-3f);
      const float decay = step * job.controls.decay + lr * weight_decay, scale = job.direction_scale;
      Vec slopes = {};
      for_vectors(chunk_length(job, chunk), [&](Index offset, int count) INLINED {
        const Index at = chunk * kChunk + offset;
        const Vec direction = clip(scale * load(job.direction + at, count), kClip), param = job.param.read(at, count);
        store(job.direction + at, direction, count);
        job.param.write(at, param - (step * direction + decay * moderate(param)), count, steps_taken);
        slopes += direction * load(job.momentum + at, count);
      });
      return Sums{total(slopes)};
    });
    for (Index number = 0; number < job_count(); ++number) {
      Signals& signals = *jobs_[number].signals;
      signals.age += 1;
      signals.momentum_square = jobs_[number].momentum_square;
      signals.slope = mean(chunks_, number, 0);
      signals.alignment = signals.slope / std::sqrt(signals.momentum_square + 1e-12f);
    }
  }

  const HelmCall call_;
  const Index first_, end_;
  std::vector<Job> jobs_;
  Numbering chunks_, tiles_, blocks_;
  Index threads_;
  std::vector<Workspace> spaces_;
  std::vector<Sums> sums_;
};

// Returns whether the gradients were finite. Where it can, a thread takes one particle through all the passes,
// and so finds it in its own cache.
template <class Step, class Call>
bool step(const Call& call, Index threads) {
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
