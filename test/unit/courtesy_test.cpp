#include "pg_trickle/scheduler/courtesy.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <ctime>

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

TEST(Courtesy, OffersTheCoreWhileTheJobRunsAndAgainAfterASleep) {
  {
    const Courtesy courtesy(count_offer);
    EXPECT_GT(offers_in_100_ms(), 200);
    for (const auto end = Clock::now() + 20ms; Clock::now() < end;) usleep(20'000);
    EXPECT_GT(offers_in_100_ms(), 200);
  }
  EXPECT_EQ(offers_in_100_ms(), 0);
}

// As the server waits: it spins, sleeps for a growing time from 1 ms to 1 s, and panics after 1,000 sleeps.
TEST(Courtesy, AFiveSecondWaitForASpinlockStaysFarFromAPanic) {
  const Courtesy courtesy(count_offer);
  work_for(5ms);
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

}  // namespace
}  // namespace pg_trickle::scheduler
