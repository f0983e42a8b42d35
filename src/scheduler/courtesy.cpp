// A signal cuts a sleep short, and the server's wait for a spinlock panics after 1,000 sleeps, however short.
// So no timer may repeat while the process sleeps. The short one fires once, and is set again only if the
// process has not slept since it was last set. The other starts it anew, and counts CPU time, of which a
// sleeper uses none. That one comes with the kernel's tick, so it costs next to nothing.
//
// A yield alone is not enough. The kernel shares a core fairly, so a backend that has just had its turn
// must then wait as long for the job, however often that yields. So once somebody has had the core, the job
// naps until a nap ends on time, which shows that the core was idle. The backend then owes it nothing.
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

namespace pg_trickle::scheduler {
namespace {

using namespace std::chrono_literals;
using Nanoseconds = std::chrono::nanoseconds;

constexpr Nanoseconds kBetweenOffers = 400us;
// The kernel adds 50 us to the shortest sleep.
constexpr Nanoseconds kUndisturbedNap = 150us;
// Whoever keeps the core for longer is not a few short transactions.
constexpr Nanoseconds kLongestTurn = 10ms;
// The kernel rounds this up to its tick.
constexpr Nanoseconds kCpuBetweenRestarts = 1ms;
// From Linux 6.12 on, a task that wakes takes the core at once from one with a longer slice.
constexpr Nanoseconds kLongestSlice = 100ms;
// A job holds a snapshot, which costs the application too. So it gives away at most this, and as much as it
// has used.
constexpr Nanoseconds kAllowance = 100ms;

enum Timer : uint8_t { Short, Restart };

// How often the process has left its core.
struct Switches {
  long to_sleep;
  long for_others;  // by a yield or a preemption
};

struct Job {
  bool (*may_yield)();
  Nanoseconds cpu_before;
  Nanoseconds yielded;
  Switches switches;
  bool was_interrupted = false;  // since its last offer
} job;
policy::OfferPacing pacing;
std::atomic<bool> is_courteous = false;
std::array<timer_t, 2> timers;

Nanoseconds read_clock(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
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

void end_courtesy() {
  if (!is_courteous.exchange(false)) return;
  set_timer(Short, 0ns);
  set_timer(Restart, 0ns);
  run_as_batch(false);
}

// False if it is not by the deadline.
bool nap_until_core_is_idle(Nanoseconds deadline) {
  for (Nanoseconds now = read_clock(CLOCK_MONOTONIC); now < deadline;) {
    const timespec shortest{0, 1};
    nanosleep(&shortest, nullptr);
    const Nanoseconds before = std::exchange(now, read_clock(CLOCK_MONOTONIC));
    if (now - before < kUndisturbedNap) return true;
  }
  return false;
}

void offer_core() {
  const Nanoseconds before = read_clock(CLOCK_MONOTONIC);
  if (!job.was_interrupted) sched_yield();
  const bool taken =
      std::exchange(job.was_interrupted, false) || switches_so_far().for_others != job.switches.for_others;
  pacing.note_offer(taken);
  if (!taken) return;
  if (!pacing.is_paused() && !nap_until_core_is_idle(before + kLongestTurn)) pacing.pause();
  job.switches = switches_so_far();
  job.yielded += read_clock(CLOCK_MONOTONIC) - before;
  if (job.yielded > kAllowance &&
      job.yielded > kAllowance + read_clock(CLOCK_THREAD_CPUTIME_ID) - job.cpu_before)
    end_courtesy();
}

void take_turns(Timer timer) {
  const Switches last = std::exchange(job.switches, switches_so_far());
  job.was_interrupted = job.was_interrupted || job.switches.for_others != last.for_others;
  if (job.switches.to_sleep != last.to_sleep && timer == Short) return;
  if (!pacing.is_paused() && job.may_yield()) offer_core();
  if (!is_courteous) return;
  pacing.note_timer(job.switches.for_others != last.for_others);
  run_as_batch(!pacing.is_paused());
  if (pacing.wants_timer()) set_timer(Short, kBetweenOffers);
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
  job = {may_yield, read_clock(CLOCK_THREAD_CPUTIME_ID), 0ns, switches_so_far()};
  const bool wants_timer = pacing.wants_timer();
  is_courteous = true;
  set_timer(Restart, kCpuBetweenRestarts);
  if (wants_timer) set_timer(Short, kBetweenOffers);
}

Courtesy::~Courtesy() { end_courtesy(); }

}  // namespace pg_trickle::scheduler

#else

pg_trickle::scheduler::Courtesy::Courtesy(bool (* /*may_yield*/)()) {}
pg_trickle::scheduler::Courtesy::~Courtesy() = default;

#endif
