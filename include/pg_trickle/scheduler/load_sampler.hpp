// Measures how busy the server and the machine are.
#pragma once

#include "pg_trickle/scheduler/shared.hpp"

namespace pg_trickle::scheduler {

class LoadSampler {
 public:
  LoadSampler();
  // `elapsed` is the time since the last sample.
  policy::LoadSample sample(policy::Duration elapsed);

 private:
  policy::Duration stalled_;
  policy::Duration refresh_cpu_;
  std::vector<double> idle_;  // by core
};

}  // namespace pg_trickle::scheduler
