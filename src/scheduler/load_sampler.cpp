#include <fstream>

#include "pg_trickle/scheduler/cores.hpp"
#include "pg_trickle/scheduler/observe.hpp"

namespace pg_trickle::scheduler {
namespace {

// In a container, the root of the cgroup tree is the container's own.
double usable_cores() {
  const double cores = std::max(static_cast<double>(allowed_cores()), 1.0);
  double quota = 0;
  double period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::min(cores, quota / period) : cores;
}

// The first line reads: some avg10=0.00 avg60=0.00 avg300=0.00 total=123
policy::Duration time_stalled() {
  for (const char* path : {"/sys/fs/cgroup/cpu.pressure", "/proc/pressure/cpu"}) {
    std::string line;
    if (std::getline(std::ifstream(path), line)) {
      return policy::Duration(std::strtoll(&line[line.rfind('=') + 1], nullptr, 10));
    }
  }
  return {};
}

bool busy(const PGPROC& process) {
  if (process.procLatch.owner_pid == 0) return false;
  const uint32 wait_class = process.wait_event_info & 0xFF000000U;
  return wait_class == 0 || wait_class == PG_WAIT_LWLOCK || wait_class == PG_WAIT_LOCK ||
         wait_class == PG_WAIT_IO;
}

policy::Duration refresh_cpu() { return policy::Duration(shared().refresh_cpu_microseconds); }

}  // namespace

LoadSampler::LoadSampler() : stalled_(time_stalled()), refresh_cpu_(refresh_cpu()) {}

policy::LoadSample LoadSampler::sample(policy::Duration elapsed) {
  const LoadSampler before = std::exchange(*this, LoadSampler());
  // Client backends come first in the array, so our workers are not counted.
  const auto backends = std::ranges::count_if(std::span(ProcGlobal->allProcs, MaxConnections), busy);
  return {usable_cores(), static_cast<int>(backends),
          policy::in_seconds(stalled_ - before.stalled_) / policy::in_seconds(elapsed),
          refresh_cpu_ - before.refresh_cpu_};
}

}  // namespace pg_trickle::scheduler
