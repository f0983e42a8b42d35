// A signal cuts a sleep short, and the server's wait for a spinlock panics after 1,000 sleeps, however short.
// So no timer may repeat while the process sleeps. The short one fires once, and is set again only if the
// process has not slept since it was last set. The other starts it anew, and counts CPU time, of which a
// sleeper uses none. That one comes with the kernel's tick, so it costs next to nothing.
//
// One yield is not enough. The kernel shares a core fairly, so a backend that has just had its turn must then
// wait as long for the job. It stays on this core until it has, even if another is idle. So once somebody has
// had the core, the job stands aside until that debt is paid, in one of two ways:
// - With other cores, it keeps yielding. Its own then never looks idle, and backends settle on the others.
// - With only one, it naps until a nap ends on time, which shows that the core was idle.
#include "pg_trickle/scheduler/courtesy.hpp"

#ifdef __linux__

#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <utility>

#include "pg_trickle/policy/offers.hpp"
#include "pg_trickle/scheduler/cores.hpp"

namespace pg_trickle::scheduler {
namespace {

using namespace std::chrono_literals;
using Nanoseconds = std::chrono::nanoseconds;

// About one short statement, which is what a backend owes.
constexpr Nanoseconds kUndisturbedYields = 30us;
// The kernel adds 50 us to the shortest sleep.
constexpr Nanoseconds kUndisturbedNap = 150us;
// Whoever keeps the core for longer is not a few short transactions.
constexpr Nanoseconds kLongestTurn = 10ms;
// The kernel rounds this up to its tick.
constexpr Nanoseconds kCpuBetweenRestarts = 1ms;
// From Linux 6.12 on, a task that wakes takes the core at once from one with a longer slice.
constexpr Nanoseconds kLongestSlice = 100ms;
// A job holds a snapshot, which costs the application too. So it gives away at most this, and as long as it
// has worked.
constexpr Nanoseconds kAllowance = 100ms;

enum Timer : uint8_t { Short, Restart };

// How often the process has left its core.
struct Switches {
  long to_sleep;
  long for_others;  // by a yield or a preemption
};

struct Job {
  bool (*may_yield)();
  bool has_other_cores;
  Nanoseconds began;
  Switches switches;
  Nanoseconds yielded = 0ns;
  bool was_interrupted = false;  // since its last offer
} job;
policy::OfferPacing pacing;
std::atomic<bool> is_courteous = false;
std::array<timer_t, 2> timers;

Nanoseconds read_clock() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return std::chrono::seconds(now.tv_sec) + Nanoseconds(now.tv_nsec);
}

Switches switches_so_far() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return {usage.ru_nvcsw, usage.ru_nivcsw};
}

// Zero stops it.
void set_timer(Timer timer, Nanoseconds delay) {
  const itimerspec setting{{0, timer == Restart ? delay.count() : 0}, {0, delay.count()}};
  timer_settime(timers[timer], 0, &setting, nullptr);
}

// A batch process has the usual priority, but takes nobody's core when it wakes. Older C libraries lack
// sched_setattr(2).
void run_as_batch(bool wanted) {
  struct Attributes {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t real_time_priority;
    uint64_t slice, deadline, period;
  };
  static bool is_batch = false;
  static uint32_t usual_policy = SCHED_OTHER;
  if (std::exchange(is_batch, wanted) == wanted) return;
  Attributes attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0) return;
  if (wanted) usual_policy = attributes.policy;
  if (usual_policy == SCHED_OTHER) attributes.policy = wanted ? SCHED_BATCH : SCHED_OTHER;
  // Zero is the kernel's default.
  attributes.slice = wanted ? kLongestSlice.count() : 0;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

// Since the last call.
bool core_was_taken() {
  const Switches last = std::exchange(job.switches, switches_so_far());
  return job.switches.for_others != last.for_others;
}

// These two are false if the deadline comes first.
bool yield_until_left_alone(Nanoseconds deadline) {
  for (Nanoseconds taken_at = read_clock(); taken_at < deadline;) {
    sched_yield();
    if (core_was_taken()) taken_at = read_clock();
    if (read_clock() - taken_at > kUndisturbedYields) return true;
  }
  return false;
}

bool nap_until_core_is_idle(Nanoseconds deadline) {
  for (Nanoseconds now = read_clock(); now < deadline;) {
    const timespec shortest{0, 1};
    nanosleep(&shortest, nullptr);
    const Nanoseconds before = std::exchange(now, read_clock());
    if (now - before < kUndisturbedNap) return true;
  }
  return false;
}

void offer_core() {
  const Nanoseconds before = read_clock();
  if (!job.was_interrupted) sched_yield();
  const bool taken = std::exchange(job.was_interrupted, false) || core_was_taken();
  // Among several cores, one that is wanted at every offer need not be full.
  pacing.note_offer(taken && !job.has_other_cores);
  if (!taken) return;
  const auto stand_aside = job.has_other_cores ? yield_until_left_alone : nap_until_core_is_idle;
  if (!pacing.is_paused() && !stand_aside(before + kLongestTurn)) pacing.pause();
  job.switches = switches_so_far();
  const Nanoseconds now = read_clock();
  job.yielded += now - before;
  const Nanoseconds worked = now - job.began - job.yielded;
  if (job.yielded > kAllowance + worked) pacing.pause();
}

void take_turns(Timer timer) {
  const Switches last = job.switches;
  job.was_interrupted = core_was_taken() || job.was_interrupted;
  if (job.switches.to_sleep != last.to_sleep && timer == Short) return;
  if (!pacing.is_paused()) {
    if (job.may_yield()) {
      offer_core();
    } else {
      pacing.note_missed_offer();
    }
  }
  pacing.note_timer(job.switches.for_others != last.for_others);
  run_as_batch(!pacing.is_paused());
  if (pacing.wants_timer()) set_timer(Short, pacing.until_next_offer());
}

void on_timer(int /*signal*/, siginfo_t* source, void* /*context*/) {
  const int interrupted_errno = errno;
  if (is_courteous) take_turns(static_cast<Timer>(source->si_value.sival_int));
  errno = interrupted_errno;
}

bool create_timers() {
  const auto create = [](Timer timer, clockid_t clock) {
    sigevent event{};
    event.sigev_notify = SIGEV_SIGNAL;
    event.sigev_signo = SIGRTMIN;
    event.sigev_value.sival_int = timer;
    return timer_create(clock, &event, &timers[timer]) == 0;
  };
  struct sigaction action {};
  action.sa_sigaction = on_timer;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  return sigaction(SIGRTMIN, &action, nullptr) == 0 && create(Short, CLOCK_MONOTONIC) &&
         create(Restart, CLOCK_THREAD_CPUTIME_ID);
}

}  // namespace

Courtesy::Courtesy(bool (*may_yield)()) {
  static const bool has_timers = create_timers();
  if (!has_timers) return;
  run_as_batch(!pacing.is_paused());
  job = {may_yield, allowed_cores() > 1, read_clock(), switches_so_far()};
  is_courteous = true;
  // Waking for the job may have taken somebody's core.
  take_turns(Restart);
  set_timer(Restart, kCpuBetweenRestarts);
}

Courtesy::~Courtesy() {
  if (!is_courteous.exchange(false)) return;
  set_timer(Short, 0ns);
  set_timer(Restart, 0ns);
  run_as_batch(false);
}

}  // namespace pg_trickle::scheduler

#else

pg_trickle::scheduler::Courtesy::Courtesy(bool (* /*may_yield*/)()) {}
pg_trickle::scheduler::Courtesy::~Courtesy() = default;

#endif
