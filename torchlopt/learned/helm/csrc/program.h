// Runs the instructions that tracing.py has recorded, with a lane for each tensor of one particle.
#pragma once
#include <algorithm>
#include <numeric>
#include <vector>

#include "../../kernels/csrc/simd.h"
#include "call.h"

namespace helm {

enum class Operation : std::int32_t {
  kConstant, kWeight, kLoad, kLoadInteger, kStore, kCopy, kDot, kSum, kAmax, kWhere,
  kAdd, kSub, kMul, kDiv, kFmod, kMaximum, kMinimum, kLt, kLe, kEq, kAbs, kSqrt, kExp, kLog, kTanh,
};

// The fields are its operands, and then its numbers. A dot has its first operand and their count.
struct Instruction {
  Operation operation;
  std::int32_t a, b, c, d;
  float constant;
};

// `values` is scratch. Lanes past the last tensor hold leftovers, which nothing reads.
inline void run_program(const Call& call, const Instruction* program, Index length, Index particle, std::vector<float>& values) {
  const Index count = call.tensor_count, stride = (count + kLanes - 1) / kLanes * kLanes, tables = call.table_count;
  float* const* const rows = call.rows + particle * count * tables;
  const float* const weights = call.weights + particle * call.weight_count;
  if (Index(values.size()) < length * stride) values.resize(length * stride);
  float* const first = values.data();
  for (Index place = 0; place < length; ++place) {
    const Instruction now = program[place];
    float* const out = first + place * stride;
    auto of = [&](Index operand) INLINED { return first + operand * stride; };
    auto vectors = [&](auto body) INLINED { for (Index at = 0; at < stride; at += kLanes) store(out + at, body(at)); };
    auto lanes = [&](auto body) INLINED { for (Index at = 0; at < count; ++at) out[at] = body(at); };
    auto fill = [&](float value) INLINED { vectors([&](Index) INLINED { return splat(value); }); };
    auto pairs = [&](auto body) INLINED { vectors([&](Index at) INLINED { return body(load(of(now.a) + at), load(of(now.b) + at)); }); };
    switch (now.operation) {
      case Operation::kConstant: fill(now.constant); break;
      case Operation::kWeight: fill(weights[now.a]); break;
      case Operation::kLoad: lanes([&](Index at) { return rows[at * tables + now.a][now.b]; }); break;
      case Operation::kLoadInteger: fill(*reinterpret_cast<const Index*>(rows[now.a])); break;
      case Operation::kStore: for (Index at = 0; at < count; ++at) rows[at * tables + now.b][now.c] = of(now.a)[at]; break;
      case Operation::kCopy: vectors([&](Index at) { return load(of(now.a) + at); }); break;
      case Operation::kDot:
        vectors([&](Index at) {
          Vec sum = {};
          for (int k = 0; k < now.b; ++k) sum += load(of(now.a + k) + at) * weights[now.c + k * now.d];
          return sum;
        });
        break;
      case Operation::kSum: fill(std::accumulate(of(now.a), of(now.a) + count, 0.0)); break;
      case Operation::kAmax: fill(*std::max_element(of(now.a), of(now.a) + count)); break;
      case Operation::kWhere: vectors([&](Index at) { return load(of(now.a) + at) != 0 ? load(of(now.b) + at) : load(of(now.c) + at); }); break;
      case Operation::kAdd: pairs([](Vec x, Vec y) { return x + y; }); break;
      case Operation::kSub: pairs([](Vec x, Vec y) { return x - y; }); break;
      case Operation::kMul: pairs([](Vec x, Vec y) { return x * y; }); break;
      case Operation::kDiv: pairs([](Vec x, Vec y) { return x / y; }); break;
      case Operation::kFmod: lanes([&](Index at) { return std::fmod(of(now.a)[at], of(now.b)[at]); }); break;
      case Operation::kMaximum: pairs([](Vec x, Vec y) { return y > x ? y : x; }); break;
      case Operation::kMinimum: pairs([](Vec x, Vec y) { return y < x ? y : x; }); break;
      case Operation::kLt: pairs([](Vec x, Vec y) { return x < y ? splat(1) : Vec{}; }); break;
      case Operation::kLe: pairs([](Vec x, Vec y) { return x <= y ? splat(1) : Vec{}; }); break;
      case Operation::kEq: pairs([](Vec x, Vec y) { return x == y ? splat(1) : Vec{}; }); break;
      case Operation::kAbs: vectors([&](Index at) { return magnitude(load(of(now.a) + at)); }); break;
      case Operation::kSqrt: lanes([&](Index at) { return std::sqrt(of(now.a)[at]); }); break;
      case Operation::kExp: vectors([&](Index at) { return exponential(load(of(now.a) + at)); }); break;
      case Operation::kLog: lanes([&](Index at) { return std::log(of(now.a)[at]); }); break;
      case Operation::kTanh: vectors([&](Index at) { return 1 - 2 / (exponential(2 * at_most(load(of(now.a) + at), 20)) + 1); }); break;
    }
  }
}

}  // namespace helm
