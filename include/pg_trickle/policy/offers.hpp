// How often a job offers its core to others. An offer takes a timer's interrupt, which in a virtual machine
// costs as much as 20 microseconds of work, and one that is taken leaves the job with cold caches.
#pragma once

#include <algorithm>
#include <chrono>

namespace pg_trickle::policy {

// It outlasts a job, since most are too short to find out who else is there.
class OfferPacing {
 public:
  // Whether the next offer should come before the kernel's next tick.
  [[nodiscard]] bool wants_timer() const { return offers_left_ > 0 && !is_paused(); }
  [[nodiscard]] std::chrono::microseconds until_next_offer() const {
    return missed_in_a_row_ > 0 && missed_in_a_row_ <= kMostRetries ? kUntilRetry : kBetweenOffers;
  }
  // The core is never free, so giving way would only keep the job's snapshot for longer.
  [[nodiscard]] bool is_paused() const { return ticks_paused_ > 0; }

  // `shared` says that another process has had the core since the last one.
  void note_timer(bool shared) {
    ticks_paused_ = std::max(ticks_paused_ - 1, 0);
    offers_left_ = std::clamp(offers_left_ + (shared ? kOffersPerTurn : -1), 0, kMostOffers);
  }

  // The job held a lock, as it does half of the time, though seldom for more than a moment.
  void note_missed_offer() { missed_in_a_row_ = std::min(missed_in_a_row_, kMostRetries) + 1; }

  void note_offer(bool taken) {
    missed_in_a_row_ = 0;
    taken_in_a_row_ = taken ? taken_in_a_row_ + 1 : 0;
    if (taken_in_a_row_ >= kCrowd) pause();
  }

  void pause() {
    ticks_paused_ = kPauseTicks;
    taken_in_a_row_ = kCrowd - kOffersAfterPause;
  }

 private:
  static constexpr std::chrono::microseconds kBetweenOffers{400};
  static constexpr std::chrono::microseconds kUntilRetry{50};
  static constexpr int kMostRetries = 20;
  static constexpr int kOffersPerTurn = 25;
  static constexpr int kMostOffers = 100;
  static constexpr int kCrowd = 10;
  static constexpr int kPauseTicks = 5;
  static constexpr int kOffersAfterPause = 3;

  int missed_in_a_row_ = 0;
  int offers_left_ = 0;
  int taken_in_a_row_ = 0;
  int ticks_paused_ = 0;
};

}  // namespace pg_trickle::policy
