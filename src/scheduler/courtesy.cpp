// A signal cuts a sleep short, and the server's wait for a spinlock panics after 1,000 sleeps, however short.
// So no timer may repeat while the process sleeps. The short one fires once, and is set again only if the
// process has not slept since it was last set. The other starts it anew, and counts CPU time, of which a
// sleeper uses none.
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

namespace pg_trickle::scheduler {
namespace {

using namespace std::chrono_literals;
using Nanoseconds = std::chrono::nanoseconds;

constexpr Nanoseconds kBetweenYields = 200us;
constexpr Nanoseconds kLongTurn = 1ms;
// The kernel rounds this up to its tick.
constexpr Nanoseconds kCpuBetweenRestarts = 1ms;
// From Linux 6.12 on, a task that wakes takes the core at once from one with a longer slice.
constexpr Nanoseconds kLongestSlice = 100ms;
// A job holds a snapshot, which costs the application too. So it gives away at most this, and as much as it
// has used.
constexpr Nanoseconds kAllowance = 100ms;

enum Timer : uint8_t { Short, Restart };

struct Job {
  bool (*may_yield)();
  Nanoseconds cpu_before;
  Nanoseconds yielded;
  long sleeps;
} job;
std::atomic<bool> is_courteous = false;
std::array<timer_t, 2> timers;

Nanoseconds read_clock(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return std::chrono::seconds(now.tv_sec) + Nanoseconds(now.tv_nsec);
}

// Neither a yield nor a preemption counts.
long sleeps_so_far() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nvcsw;
}

// Zero stops it.
void set_timer(Timer timer, Nanoseconds delay) {
  const itimerspec setting{{0, timer == Restart ? delay.count() : 0}, {0, delay.count()}};
  timer_settime(timers[timer], 0, &setting, nullptr);
}

// Zero is the kernel's default. Older C libraries lack sched_setattr(2).
void ask_for_slice(Nanoseconds slice) {
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t real_time_priority;
    uint64_t slice, deadline, period;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0) return;
  attributes.slice = slice.count();
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

void end_courtesy() {
  if (!is_courteous.exchange(false)) return;
  set_timer(Short, 0ns);
  set_timer(Restart, 0ns);
  ask_for_slice(0ns);
}

void offer_core(Timer timer) {
  const long sleeps = sleeps_so_far();
  if (std::exchange(job.sleeps, sleeps) != sleeps && timer == Short) return;
  const Nanoseconds before = read_clock(CLOCK_MONOTONIC);
  if (job.may_yield()) sched_yield();
  const Nanoseconds given = read_clock(CLOCK_MONOTONIC) - before;
  job.yielded += given;
  if (job.yielded > kAllowance &&
      job.yielded > kAllowance + read_clock(CLOCK_THREAD_CPUTIME_ID) - job.cpu_before)
    return end_courtesy();
  // Each offer costs an interrupt and cold caches. One who kept the core so long was not a single
  // transaction.
  set_timer(Short, given > kLongTurn ? kLongTurn : kBetweenYields);
}

void on_timer(int /*signal*/, siginfo_t* source, void* /*context*/) {
  const int interrupted_errno = errno;
  if (is_courteous) offer_core(static_cast<Timer>(source->si_value.sival_int));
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
  job = {may_yield, read_clock(CLOCK_THREAD_CPUTIME_ID), 0ns, sleeps_so_far()};
  is_courteous = true;
  ask_for_slice(kLongestSlice);
  set_timer(Restart, kCpuBetweenRestarts);
  set_timer(Short, kBetweenYields);
}

Courtesy::~Courtesy() { end_courtesy(); }

}  // namespace pg_trickle::scheduler

#else

pg_trickle::scheduler::Courtesy::Courtesy(bool (* /*may_yield*/)()) {}
pg_trickle::scheduler::Courtesy::~Courtesy() = default;

#endif
