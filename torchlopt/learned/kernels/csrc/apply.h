// Third pass: inputs, network and update, without the inputs ever leaving the cache.
#pragma once
#include "factors.h"
#include "network.h"
#include "threads.h"

constexpr Index kPatternVectors = RowPattern::kCapacity / kLanes;

// Runs one tile. What depends on the column alone or on the row alone enters as a bias of the first layer.
template <class Features, bool kNarrow>
class TileUpdate {
 public:
  TileUpdate(const Call& call, const Job& job, const Tile& tile, const Network& network, float gain, float exp_mult, Vec* memory)
      : job_(job), tile_(tile), pattern_(job, tile), network_(network), gain_(gain), exp_mult_(exp_mult),
        lr_(job.shape->step_sizes[0]), weight_decay_(job.shape->step_sizes[1]),
        steps_taken_(call.counts[job.particle]), keeps_params_(call.keeps_params),
        column_biases_(memory + kPatternVectors * network.width), row_biases_((float*)memory) {}

  void run() {
    for (Index slab = tile_.first_slab; slab < tile_.end_slab; ++slab) {
      const Index first_column = slab * job_.columns + tile_.first_column;
      if (Features::kFactored) fold_columns(first_column);
      for (Index row = tile_.first_row; row < tile_.end_row; ++row) {
        const Index row_number = job_.row_number(slab, row);
        if (Features::kFactored) {
          factors_.start(job_, pattern_, first_column, row_number);
          fold_row(row_number);
        }
        run_row(row_number * job_.columns + tile_.first_column);
      }
    }
  }

 private:
  INLINE Index width() const { return kNarrow ? kUnits : network_.width; }

  // Gives each unit's sum over a side's six inputs to emit(unit, sum).
  template <class Emit>
  INLINE void fold(const Side& side, const Vec (&inputs)[6], Emit emit) const {
    const float* weights = network_.first_weights(Features::kCount + side_input(job_, side));
    for (Index unit = 0; unit < width(); ++unit) {
      Vec sum = {};
      UNROLL for (int i = 0; i < 6; ++i) sum += weights[(i < 3 ? i : i + 3) * width() + unit] * inputs[i];
      emit(unit, sum);
    }
  }

  static INLINE const float* table(const Side& side, int input) {
    return (input < 3 ? side.average : side.inverse_root) + input % 3 * side.size;
  }

  void fold_columns(Index first_column) {
    for_vectors(tile_.width, [&](Index column, int count) INLINED {
      Vec inputs[6], *biases = column_biases_ + column / kLanes * network_.width;
      UNROLL for (int i = 0; i < 6; ++i) inputs[i] = load(table(job_.over_x, i) + first_column + column, count);
      fold(job_.over_x, inputs, [&](Index unit, Vec sum) INLINED { biases[unit] = sum + network_.first_bias()[unit]; });
    });
  }

  INLINE void fold_row(Index row_number) {
    alignas(Vec) float patterns[6][RowPattern::kCapacity];
    UNROLL for (int i = 0; i < 6; ++i) pattern_.lay_out(table(job_.over_y, i) + row_number * job_.shape->inner, patterns[i]);
    for (Index at = 0; at < pattern_.length(); at += kLanes) {
      Vec inputs[6];
      UNROLL for (int i = 0; i < 6; ++i) inputs[i] = load(patterns[i] + at);
      fold(job_.over_y, inputs, [&](Index unit, Vec sum) INLINED { store(row_biases_ + unit * pattern_.length() + at, sum); });
    }
  }

  INLINE void run_row(Index start) {
    Index column = 0, phase = 0;
    for (; column + kBlock * kLanes <= tile_.width; column += kBlock * kLanes) {
      run_block<kBlock>(start, column, kLanes, phase);
    }
    if (column < tile_.width) run_last_block<kBlock>(start, column, phase);
  }

  template <int kVectors>
  void run_last_block(Index start, Index column, Index phase) {
    const int in_last_vector = int(tile_.width - column) - (kVectors - 1) * kLanes;
    if (in_last_vector > 0) return run_block<kVectors>(start, column, in_last_vector, phase);
    if constexpr (kVectors > 1) run_last_block<kVectors - 1>(start, column, phase);
  }

  template <int kVectors>
  INLINE void run_block(Index start, Index column, int in_last_vector, Index& phase) {
    const float* row_biases[kVectors];
    auto count = [&](int v) INLINED { return v == kVectors - 1 ? in_last_vector : kLanes; };
    auto inputs = [&](int v, Vec* values) INLINED {
      Vec factors[3] = {};
      if (Features::kFactored) factors_.read(column + v * kLanes, phase, count(v), factors);
      row_biases[v] = row_biases_ + phase;
      phase = pattern_.next(phase);
      Features::template compute<false>(job_, start + column + v * kLanes, count(v), factors, values);
    };
    const Index pattern_length = pattern_.length();
    const Vec* column_biases = column_biases_ + column / kLanes * width();
    auto bias = [&](Index unit, int v) INLINED {
      if (!Features::kFactored) return splat(network_.first_bias()[unit]);
      return column_biases[v * width() + unit] + load(row_biases[v] + unit * pattern_length);
    };
    Vec outputs[2][kVectors];
    if constexpr (kNarrow) network_.run_narrow<Features::kCount>(inputs, bias, outputs);
    else network_.run<Features::kCount>(inputs, bias, outputs);
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Index at = start + column + v * kLanes;
      const Vec update = -gain_ * outputs[0][v] * exponential(exp_mult_ * outputs[1][v]);
      const Vec param = job_.param.read(at, count(v));
      if (keeps_params_) store((float*)job_.grad.data + at, update, count(v));
      else job_.param.write(at, param + lr_ * (update - weight_decay_ * moderate(param)), count(v), steps_taken_);
    }
  }

  const Job job_;
  const Tile tile_;
  const RowPattern pattern_;
  const Network network_;
  const float gain_, exp_mult_, lr_, weight_decay_;
  const Index steps_taken_;
  const bool keeps_params_;
  Vec* const column_biases_;
  float* const row_biases_;
  RowFactors factors_;
};

// Each thread's room for its network and its tables of biases.
struct Scratch {
  struct alignas(Vec) Slot {
    Vec value;
  };
  Index for_network, per_thread;
  std::unique_ptr<Slot[]> slots;

  Scratch(const Call& call, const Networks& networks, Index threads)
      : for_network(Network::vectors_needed(networks)),
        per_thread(for_network + (kPatternVectors + widest_tile(call) / kLanes + kBlock + 1) * Network::padded(networks.hidden_size)),
        slots(new Slot[per_thread * threads]) {}
};

inline void apply(const Plan& plan, const Networks& networks) {
  const Call& call = plan.call;
  const Scratch scratch(call, networks, plan.threads);
  // Backwards, to start with what the second pass left in the cache.
  run_tasks(call.run_on_team, plan.threads, plan.tiles, kBackwards, [&](Index task, Index thread) {
    const Index number = plan.tiles.job_of(task);
    const Job& job = plan.jobs[number];
    if (job.shape->step_sizes[0] == 0 && !call.keeps_params) return;
    const float* weights = networks.weights + job.tensor * networks.weights_per_tensor + job.particle * networks.weights_per_particle;
    const float gain = networks.gains[job.tensor * networks.gains_per_tensor + job.particle * networks.gains_per_particle];
    Vec* memory = &scratch.slots[thread * scratch.per_thread].value;
    with_features(call.features, job, [&](auto features) {
      using Features = decltype(features);
      float normalisers[Features::kInputs];
      const double* moments = call.moments + number * kMoments;
      for (int i = 0; i < Features::kInputs; ++i) {
        normalisers[i] = 1.0f / std::sqrt(float(call.norm_eps + moments[i] / moments[kMostInputs]));
      }
      const Network network(networks, weights, normalisers, Features::kInputs, memory);
      const Tile tile = job.tile(task - plan.tiles.first[number]);
      Vec* biases = memory + scratch.for_network;
      if (network.width == kUnits) TileUpdate<Features, true>(call, job, tile, network, gain, networks.exp_mult, biases).run();
      else TileUpdate<Features, false>(call, job, tile, network, gain, networks.exp_mult, biases).run();
    });
  });
}
