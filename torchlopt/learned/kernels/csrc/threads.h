// Sharing numbered tasks among threads. No result may depend on which thread took which task.
#pragma once
#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

#include "simd.h"

// Calls body(task, thread) for each task, with thread < threads.
template <class Body>
void run_tasks(const Call& call, Index threads, Index tasks, Body body) {
  std::atomic<Index> next_task{0}, next_thread{0};
  auto work = [&] {
    const FlushDenormals flush;
    const Index thread = next_thread++;
    for (Index task; (task = next_task++) < tasks;) body(task, thread);
  };
  if (threads <= 1 || tasks <= 1) return work();
  // PyTorch's own team is still spinning from its last operation, and would fight threads of ours for the cores.
  if (call.run_on_team) {
    return call.run_on_team([](void* job) { (*static_cast<decltype(work)*>(job))(); }, &work, threads, 0);
  }
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    for (Index helper = 1; helper < std::min(threads, tasks); ++helper) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // The threads that did start take all the tasks.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
}
