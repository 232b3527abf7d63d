// How a call is cut into jobs (one slice of one particle's tensor) and each job into tiles.
// The cuts depend on shapes alone, and partial sums are added in tile order: threads cannot change a bit.
#pragma once
#include <algorithm>
#include <memory>
#include <vector>

#include "storage.h"
#include "threads.h"

constexpr Index kLongestPeriod = 1024, kFewestRows = 32, kSmallTile = 1 << 14, kLargeTile = 1 << 17;
// Below this many elements, waking a second thread costs more than it saves.
constexpr Index kWorthThreads = 1 << 12;

INLINE Index divide_up(Index a, Index b) { return (a + b - 1) / b; }

// Whole rows stream from memory best, but a tile's table of biases must stay in the cache.
INLINE Index widest_tile(const Call& call) { return std::max<Index>(kLongestPeriod, 32768 / std::max<Index>(call.hidden_size, 4)); }

// One axis in nearly equal parts of at most about `longest`.
struct Cut {
  Index length = 0, step = 1, count = 0;

  Cut() = default;
  Cut(Index length, Index longest, Index multiple = 1) : length(length) {
    if (length == 0) return;
    step = divide_up(divide_up(length, divide_up(length, longest)), multiple) * multiple;
    count = divide_up(length, step);
  }
  Index begin(Index part) const { return part * step; }
  Index end(Index part) const { return std::min(length, (part + 1) * step); }
};

// A slab is the matrix of x rows and y * inner columns at one (outer, middle).
struct Tile {
  Index first_slab, end_slab, first_row, end_row, first_column, width;
};

// A second moment averaged over one axis, and two tables made from it. Each holds 3 decays of `size`.
struct Side {
  float *average, *inverse_root, *factor;
  Index size;
};

struct Job {
  const TensorArguments* shape;
  Index tensor, piece, particle, size, columns;
  Array param, grad;
  float *momentum, *rms, *sums;
  Side over_x, over_y;
  float decay[kDecays], grad_clip, rms_eps;
  Cut slab_cut, row_cut, column_cut;
  float* column_partials;  // One set of sums over x for each part of row_cut.

  bool factored() const { return shape->factoring != kUnfactored; }
  Index strips() const { return slab_cut.count * row_cut.count; }
  Index tiles() const { return strips() * column_cut.count; }

  // A strip is a tile as wide as its slabs.
  Tile strip(Index number) const {
    const Index slabs = number / row_cut.count, rows = number % row_cut.count;
    return {slab_cut.begin(slabs), slab_cut.end(slabs), row_cut.begin(rows), row_cut.end(rows), 0, columns};
  }
  Tile tile(Index number) const {
    Tile tile = strip(number / column_cut.count);
    tile.first_column = column_cut.begin(number % column_cut.count);
    tile.width = column_cut.end(number % column_cut.count) - tile.first_column;
    return tile;
  }
  // Times `columns`, where the row starts in the tensor; times inner, where it starts in over_y.
  Index row_number(Index slab, Index row) const {
    return (slab / shape->middle * shape->x + row) * shape->middle + slab % shape->middle;
  }
};

struct Plan {
  Call call;
  std::vector<Job> jobs;
  Numbering whole_jobs, strips, tiles;
  Index elements = 0, threads = 1;
  std::unique_ptr<float[]> tables;

  explicit Plan(const Call& arguments) : call(arguments) {
    Index floats = 0;
    jobs.reserve(call.tensor_count * call.particles);
    for (Index tensor = 0; tensor < call.tensor_count; ++tensor) {
      for (Index piece = 0; piece < call.particles * call.tensors[tensor].slices; ++piece) {
        const Job& job = jobs.emplace_back(make_job(tensor, piece));
        whole_jobs.add(1, job.size);
        strips.add(job.strips(), job.size);
        tiles.add(job.tiles(), job.size);
        elements += job.size;
        floats += table_size(job);
      }
    }
    tables.reset(new float[floats]);
    float* free = tables.get();
    for (Job& job : jobs) {
      if (!job.factored()) continue;
      job.column_partials = free + 6 * (job.over_x.size + job.over_y.size);
      job.over_x.inverse_root = free;
      job.over_x.factor = job.over_x.inverse_root + 3 * job.over_x.size;
      job.over_y.inverse_root = job.over_x.factor + 3 * job.over_x.size;
      job.over_y.factor = job.over_y.inverse_root + 3 * job.over_y.size;
      free += table_size(job);
    }
  }

  void begin_step(Index most_threads) {
    threads = elements < kWorthThreads ? 1 : most_threads;
    for (Job& job : jobs) {
      // Meta-training overwrites them between windows.
      std::copy_n(call.decays + job.particle * kDecays, kDecays, job.decay);
      job.param = Array(call.addresses[job.tensor], job.shape->param_storage, job.piece * job.size);
      job.grad = Array(call.addresses[call.tensor_count + job.tensor], job.shape->grad_storage, job.piece * job.size);
    }
  }

 private:
  static Index table_size(const Job& job) {
    return job.factored() ? (6 + job.row_cut.count) * job.over_x.size + 6 * job.over_y.size : 0;
  }

  Job make_job(Index tensor, Index piece) const {
    const TensorArguments& t = call.tensors[tensor];
    const Index slabs = t.outer * t.middle, columns = t.y * t.inner, size = slabs * t.x * columns;
    const Index over_x = slabs * columns, over_y = t.factoring == kUnfactored ? 0 : slabs * t.x * t.inner;
    auto own = [piece](float* base, Index stride) { return base ? base + piece * stride : nullptr; };
    Job job{&t, tensor, piece, piece / t.slices, size, columns,
            Array(nullptr, t.param_storage, 0), Array(nullptr, t.grad_storage, 0),
            own(t.momentum, (call.features == kMomenta ? 6 : 3) * size), own(t.rms, size),
            t.factoring != kUnfactored ? call.sums + t.sums_offset + piece * (over_x + over_y) : nullptr,
            {own(t.over_x, 3 * over_x), nullptr, nullptr, over_x},
            {own(t.over_y, 3 * over_y), nullptr, nullptr, over_y},
            {}, float(call.grad_clip), float(call.rms_eps), {}, {}, {}, nullptr};
    if (size == 0) return job;
    const Index target = std::clamp(size / 32, kSmallTile, kLargeTile);
    job.column_cut = Cut(columns, !job.factored() ? target : t.inner > kLongestPeriod ? kLongestPeriod : widest_tile(call), kBlock * kLanes);
    job.row_cut = Cut(t.x, std::max(kFewestRows, target / std::min(columns, job.column_cut.step)));
    job.slab_cut = Cut(slabs, std::max<Index>(1, target / (t.x * columns)));
    return job;
  }
};
