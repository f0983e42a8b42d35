#include "pg_trickle/scheduler/short_spells.hpp"

#include <csignal>
#include <ctime>

namespace pg_trickle::scheduler {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// A spell is about as long as one quick transaction.
constexpr std::chrono::nanoseconds kSpell = 250us;
constexpr std::chrono::nanoseconds kRest = 1000us;
constexpr std::chrono::nanoseconds kLockHeld = 50us;
// A signal cuts a sleep short, and the server panics once a wait for a spinlock has slept 1,000 times.
constexpr int kMostSignals = 500;

// The executor has no hook between rows, and the server's own timeouts count in milliseconds.
timer_t spell_timer;
std::atomic<Clock::time_point> spells_end;
std::atomic<int> signals_left;

void interrupt_in(std::chrono::nanoseconds delay) {
  const itimerspec once{{}, {0, delay.count()}};
  timer_settime(spell_timer, 0, &once, nullptr);
}

void end_spell(int /*signal*/) {
  if (Clock::now() >= spells_end.load() || --signals_left <= 0) return;
  // Interrupts are held off under every lightweight lock, for which the application might wait.
  if (InterruptHoldoffCount > 0 || CritSectionCount > 0) return interrupt_in(kLockHeld);
  const int interrupted_errno = errno;
  const timespec rest{0, kRest.count()};
  nanosleep(&rest, nullptr);
  errno = interrupted_errno;
  interrupt_in(kSpell);
}

void create_spell_timer() {
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGVTALRM;
  pqsignal(SIGVTALRM, end_spell);
  if (timer_create(CLOCK_MONOTONIC, &event, &spell_timer) != 0)
    throw pg::Error(ERRCODE_INSUFFICIENT_RESOURCES, "could not create a timer", strerror(errno));
}

}  // namespace

ShortSpells::ShortSpells(policy::Duration at_most) {
  if (at_most <= 0s) return;
  [[maybe_unused]] static const bool created = (create_spell_timer(), true);
  signals_left = kMostSignals;
  spells_end = Clock::now() + at_most;
  interrupt_in(kSpell);
}

ShortSpells::~ShortSpells() { spells_end = Clock::time_point(); }

}  // namespace pg_trickle::scheduler
