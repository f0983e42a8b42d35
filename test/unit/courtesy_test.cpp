#include "pg_trickle/scheduler/courtesy.hpp"

#include <gtest/gtest.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <ctime>
#include <thread>

#include "pg_trickle/policy/offers.hpp"
#include "pg_trickle/scheduler/cores.hpp"

namespace pg_trickle::scheduler {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

std::atomic<int> offers = 0;

// Refusing keeps a loaded machine from using up the job's allowance.
bool count_offer() {
  ++offers;
  return false;
}

void work_for(std::chrono::microseconds cpu) {
  for (const std::clock_t end = std::clock() + cpu.count(); std::clock() < end;) continue;
}

// A tick of the kernel alone would give 100 at most.
int offers_in_100_ms() {
  offers = 0;
  work_for(100ms);
  return offers;
}

// The short timer starts at a tick, which on a loaded machine can be long in finding this thread running.
bool comes_to_offer_often() {
  for (int i = 0; i < 20; ++i) {
    if (offers_in_100_ms() > 200) return true;
  }
  return false;
}

// Wakes every two milliseconds, on the one core to which it keeps this thread too.
class Neighbour {
 public:
  Neighbour() {
    sched_getaffinity(0, sizeof cores_, &cores_);
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    sigset_t all{};
    sigset_t usual{};
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &usual);
    thread_ = std::thread([this] {
      while (!done_) usleep(2000);
    });
    pthread_sigmask(SIG_SETMASK, &usual, nullptr);
  }
  ~Neighbour() {
    done_ = true;
    thread_.join();
    sched_setaffinity(0, sizeof cores_, &cores_);
  }

 private:
  cpu_set_t cores_{};
  std::atomic<bool> done_ = false;
  std::thread thread_;
};

TEST(Courtesy, OffersASharedCoreWhileTheJobRunsAndAgainAfterASleep) {
  const Neighbour neighbour;
  const int usual_policy = sched_getscheduler(0);
  {
    const Courtesy courtesy(count_offer);
    EXPECT_TRUE(comes_to_offer_often());
    for (const auto end = Clock::now() + 20ms; Clock::now() < end;) usleep(20'000);
    EXPECT_TRUE(comes_to_offer_often());
  }
  EXPECT_EQ(offers_in_100_ms(), 0);
  EXPECT_EQ(sched_getscheduler(0), usual_policy);
}

// Of 1,000 times at which the short timer could fire, when another process wants the core at every nth. The
// kernel ticks at every tenth.
int timers_with_a_rival_every(int nth) {
  policy::OfferPacing pacing;
  int timers = 0;
  bool wanted = false;
  for (int time = 1; time <= 1000; ++time) {
    wanted = wanted || time % nth == 0;
    timers += pacing.wants_timer() ? 1 : 0;
    if (!pacing.wants_timer() && time % 10 != 0) continue;
    if (!pacing.is_paused()) pacing.note_offer(wanted);
    pacing.note_timer(std::exchange(wanted, false));
  }
  return timers;
}

TEST(Courtesy, TheTimerRunsOnlyOnACoreThatIsSharedButNotFull) {
  EXPECT_EQ(timers_with_a_rival_every(2000), 0);
  EXPECT_LT(timers_with_a_rival_every(400), 60);
  EXPECT_EQ(timers_with_a_rival_every(20), 980);
  EXPECT_EQ(timers_with_a_rival_every(2), 990);
  EXPECT_LT(timers_with_a_rival_every(1), 100);
}

// As the server waits: it spins, sleeps for a growing time from 1 ms to 1 s, and panics after 1,000 sleeps.
TEST(Courtesy, AFiveSecondWaitForASpinlockStaysFarFromAPanic) {
  const Neighbour neighbour;
  const Courtesy courtesy(count_offer);
  work_for(20ms);
  int sleeps = 0;
  auto delay = 1000us;
  for (const auto end = Clock::now() + 5s; Clock::now() < end && sleeps < 1000; ++sleeps) {
    work_for(50us);
    usleep(delay.count());
    delay = delay < 666ms ? delay * 3 / 2 : 1000us;
  }
  // Undisturbed, it takes 50.
  EXPECT_LT(sleeps, 100);
}

long naps_in_300_ms() {
  rusage before{};
  rusage after{};
  getrusage(RUSAGE_THREAD, &before);
  work_for(300ms);
  getrusage(RUSAGE_THREAD, &after);
  return after.ru_nvcsw - before.ru_nvcsw;
}

long naps_on_one_core(bool (*may_yield)()) {
  const Neighbour neighbour;
  const Courtesy courtesy(may_yield);
  return naps_in_300_ms();
}

TEST(Courtesy, NapsForANeighbourOnlyWhereItMay) {
  const long by_accident = naps_on_one_core([] { return false; });
  EXPECT_GT(naps_on_one_core([] { return true; }), by_accident);
}

// An idle core would draw backends to it.
TEST(Courtesy, StaysAwakeIfThereAreOtherCores) {
  if (allowed_cores() == 1) GTEST_SKIP() << "needs two cores";
  const long on_one_core = naps_on_one_core([] { return true; });
  // It counts the cores as it starts, before the neighbour takes them away.
  const Courtesy courtesy([] { return true; });
  const Neighbour neighbour;
  EXPECT_LT(naps_in_300_ms() * 2, on_one_core);
}

TEST(Courtesy, AnOfferThatALockPreventsIsSoonTriedAgainButNotForEver) {
  policy::OfferPacing pacing;
  const auto usual = pacing.until_next_offer();
  pacing.note_missed_offer();
  EXPECT_LT(pacing.until_next_offer(), usual / 4);
  for (int i = 0; i < 100; ++i) pacing.note_missed_offer();
  EXPECT_EQ(pacing.until_next_offer(), usual);
  pacing.note_offer(false);
  EXPECT_EQ(pacing.until_next_offer(), usual);
  pacing.note_missed_offer();
  EXPECT_LT(pacing.until_next_offer(), usual / 4);
}

}  // namespace
}  // namespace pg_trickle::scheduler
