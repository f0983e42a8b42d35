#pragma once

#include <sched.h>

#include <cstddef>
#include <thread>

namespace pg_trickle::scheduler {

// Those on which this process may run.
inline size_t allowed_cores() {
#ifdef __linux__
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof(allowed), &allowed);
  return CPU_COUNT(&allowed);
#else
  return std::thread::hardware_concurrency();
#endif
}

}  // namespace pg_trickle::scheduler
