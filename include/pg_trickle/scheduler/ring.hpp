// Backends tell the scheduler which definitions they changed, in the invalidation ring, and what they read.
#pragma once

#include "pg_trickle/scheduler/shared.hpp"

namespace pg_trickle::scheduler {

void announce_through_ring();

// The scheduler's end.
class RingReader {
 public:
  struct News {
    std::vector<policy::TableKey> changed;
    std::vector<policy::TableKey> read;
    bool reload_everything = false;
  };

  // Returns the changes whose transactions have ended, and keeps the others for a later call.
  News read();
  // Whether a transaction is in the middle of committing, so that the next call should come soon.
  [[nodiscard]] bool expecting() const;

 private:
  std::vector<Announcement> unfinished_;
};

}  // namespace pg_trickle::scheduler
