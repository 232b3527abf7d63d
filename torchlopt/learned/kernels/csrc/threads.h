// Sharing numbered tasks among threads. No result may depend on which thread took which task.
#pragma once
#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

#include "simd.h"

// Numbers the tasks of all jobs in one sequence.
struct Numbering {
  std::vector<Index> first{0}, elements_before{0};

  void add(Index tasks, Index elements) {
    first.push_back(first.back() + tasks);
    elements_before.push_back(elements_before.back() + elements);
  }
  Index total() const { return first.back(); }
  Index job_of(Index task) const { return last_at_most(first, task); }

  // The task at which the part-th of equal shares of the elements begins.
  Index share_begin(Index part, Index parts) const {
    const Index element = elements_before.back() * part / parts, job = last_at_most(elements_before, element);
    if (part == 0) return 0;
    if (element == elements_before.back()) return total();
    const double into = double(element - elements_before[job]) / (elements_before[job + 1] - elements_before[job]);
    return first[job] + Index(into * (first[job + 1] - first[job]) + 0.5);
  }

 private:
  static Index last_at_most(const std::vector<Index>& sorted, Index value) {
    return std::upper_bound(sorted.begin(), sorted.end(), value) - sorted.begin() - 1;
  }
};

enum Direction { kForwards, kBackwards };

// Calls body(task, thread) for each task, with thread < threads. A thread starts on the share that it had
// last time, whose memory its core may still hold, and then helps with the others.
template <class Body>
void run_tasks(RunOnTeam run_on_team, Index threads, const Numbering& tasks, Direction direction, Body body) {
  struct alignas(64) Share {
    std::atomic<bool> claimed{false};
    std::atomic<Index> taken{0};
    Index begin, end;
  };
  if (tasks.total() <= 1) threads = 1;
  std::vector<Share> shares(threads);
  for (Index part = 0; part < threads; ++part) {
    shares[part].begin = tasks.share_begin(part, threads);
    shares[part].end = tasks.share_begin(part + 1, threads);
  }
  const std::thread::id caller = std::this_thread::get_id();
  auto work = [&] {
    const FlushDenormals flush;
    static thread_local Index last_time = 1;
    Index thread = 0;
    if (std::this_thread::get_id() != caller) {
      for (thread = last_time % threads; thread == 0 || shares[thread].claimed.exchange(true);) thread = (thread + 1) % threads;
      last_time = thread;
    }
    for (Index offset = 0; offset < threads; ++offset) {
      Share& share = shares[(thread + offset) % threads];
      for (Index turn; (turn = share.taken++) < share.end - share.begin;) {
        body(direction == kForwards ? share.begin + turn : share.end - 1 - turn, thread);
      }
    }
  };
  if (threads == 1) return work();
  // PyTorch's own team is still spinning from its last operation, and would fight threads of ours for the cores.
  if (run_on_team) {
    return run_on_team([](void* job) { (*static_cast<decltype(work)*>(job))(); }, &work, threads, 0);
  }
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    for (Index helper = 1; helper < std::min(threads, tasks.total()); ++helper) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // The threads that did start take all the tasks.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
}
