// The network's inputs at one vector of elements, in the order of features.py.
// With kAdvance the accumulators are stepped and written back; without, they are only read.
#pragma once
#include "plan.h"

// After those of the elements come twelve inputs: R, C, 1/sqrt(R) and 1/sqrt(C), for three decays each.
constexpr int kSideInputs = 12;

// Callers load all their averages first. Arrays a multiple of 4 KiB apart look alike to the processor,
// and a load from one would wait for a store to another.
template <bool kAdvance>
INLINE Vec moving_average(Vec average, float* at, Vec value, float decay, int count) {
  if (kAdvance) {
    average = decay * average + (1.0f - decay) * value;
    store(at, average, count);
  }
  return average;
}

INLINE Vec safe_inverse_root(Vec x) { return inverse_root(at_least(x, 1e-9f)); }

// Asks for a later vector's memory, so that fetching it overlaps with arithmetic.
template <class Features>
INLINE void prefetch(const Job& job, Index at) {
  job.grad.prefetch(at);
  job.param.prefetch(at);
  UNROLL for (int k = 0; k < Features::kMomenta; ++k) __builtin_prefetch(job.momentum + k * job.size + at, 0, 2);
  if (Features::kMomenta == 3) __builtin_prefetch(job.rms + at, 0, 2);
}

struct MomentaFeatures {
  static constexpr int kCount = 8, kInputs = 8, kMomenta = 6;
  static constexpr bool kFactored = false, kSummarises = false;

  template <bool kAdvance>
  static INLINE void compute(const Job& job, Index at, int count, const Vec*, Vec* out) {
    out[0] = job.grad.read(at, count);
    out[1] = moderate(job.param.read(at, count));
    UNROLL for (int k = 0; k < 6; ++k) out[2 + k] = load(job.momentum + k * job.size + at, count);
    UNROLL for (int k = 0; k < 6; ++k) {
      out[2 + k] = moving_average<kAdvance>(out[2 + k], job.momentum + k * job.size + at, out[0], job.decay[k], count);
    }
  }
};

template <bool kIsVelo, bool kIsFactored>
struct AdafactorFeatures {
  static constexpr int kOwn = kIsVelo ? 18 : 16, kInputs = kOwn + kSideInputs, kMomenta = 3;
  // The side inputs of a factored tensor never pass through here: they are folded into biases.
  static constexpr int kCount = kIsFactored ? kOwn : kInputs;
  static constexpr bool kFactored = kIsFactored, kSummarises = kIsVelo;

  template <bool kAdvance>
  static INLINE void compute(const Job& job, Index at, int count, const Vec* factors, Vec* out) {
    Vec g = job.grad.read(at, count);
    if (kIsVelo) g = clip(g, job.grad_clip);
    out[1] = moderate(job.param.read(at, count));
    UNROLL for (int k = 0; k < 3; ++k) out[2 + k] = load(job.momentum + k * job.size + at, count);
    const Vec v = moving_average<kAdvance>(load(job.rms + at, count), job.rms + at, g * g, job.decay[3], count);
    const Vec r = keep(inverse_root(v + job.rms_eps), count);
    out[0] = g;
    out[5] = v;
    out[9] = r;
    if constexpr (kIsVelo) {
      out[16] = clip(g, 0.1f);
      out[17] = g * r;
    }
    UNROLL for (int k = 0; k < 3; ++k) {
      const Vec m = moving_average<kAdvance>(out[2 + k], job.momentum + k * job.size + at, g, job.decay[k], count);
      out[2 + k] = m;
      out[6 + k] = m * r;
      if constexpr (kIsFactored) {
        out[10 + k] = g * factors[k];
        out[13 + k] = m * factors[k];
      } else {
        float* whole = job.over_x.average + k * job.size + at;
        const Vec full = moving_average<kAdvance>(load(whole, count), whole, g * g + 1e-30f, job.decay[4 + k], count);
        out[10 + k] = g * safe_inverse_root(full + 1e-9f);
        out[13 + k] = keep(m * inverse_root(kIsVelo ? full : full + 1e-6f), count);
        out[kOwn + k] = out[kOwn + 3 + k] = keep(full, count);
        out[kOwn + 6 + k] = out[kOwn + 9 + k] = keep(inverse_root(full + 1e-8f), count);
      }
    }
  }
};

// Calls body(Features{}) with the features of this job.
template <class Body>
INLINE void with_features(FeatureSet set, const Job& job, Body body) {
  if (set == kMomenta) return body(MomentaFeatures{});
  if (set == kAdafactor && job.factored()) return body(AdafactorFeatures<false, true>{});
  if (set == kAdafactor) return body(AdafactorFeatures<false, false>{});
  job.factored() ? body(AdafactorFeatures<true, true>{}) : body(AdafactorFeatures<true, false>{});
}

// Along a row, over_y's values repeat every `inner` columns. Laying out one period and a vector more
// lets any column's vector be read with a single load.
class RowPattern {
 public:
  static constexpr Index kCapacity = kLongestPeriod + (kBlock + 2) * kLanes;

  RowPattern(const Job& job, const Tile& tile)
      : period_(job.shape->inner), first_(tile.first_column % period_), step_(kLanes % period_),
        length_(divide_up(std::min(period_, tile.width) - 1 + kLanes, kLanes) * kLanes) {}

  Index length() const { return length_; }
  // From where one vector of columns reads the pattern to where the next one does.
  INLINE Index next(Index phase) const { return phase + step_ - (phase + step_ >= period_ ? period_ : 0); }

  INLINE void lay_out(const float* period, float* pattern) const {
    if (period_ == 1) return store(pattern, splat(*period));
    for (Index done = 0, from = first_; done < length_; from = 0) {
      const Index piece = std::min(period_ - from, length_ - done);
      for_vectors(piece, [&](Index at, int count) INLINED { store(pattern + done + at, load(period + from + at, count)); });
      done += piece;
    }
  }

 private:
  Index period_, first_, step_, length_;
};

// The three factors F of one row, as the product of each side's share.
struct RowFactors {
  alignas(Vec) float of_row[3][RowPattern::kCapacity];
  const float* of_column;
  Index stride;

  INLINE void start(const Job& job, const RowPattern& pattern, Index first_column, Index row_number) {
    of_column = job.over_x.factor + first_column;
    stride = job.over_x.size;
    for (int k = 0; k < 3; ++k) {
      pattern.lay_out(job.over_y.factor + k * job.over_y.size + row_number * job.shape->inner, of_row[k]);
    }
  }

  INLINE void read(Index column, Index phase, int count, Vec* factors) const {
    UNROLL for (int k = 0; k < 3; ++k) factors[k] = load(of_column + k * stride + column, count) * load(of_row[k] + phase);
  }
};
