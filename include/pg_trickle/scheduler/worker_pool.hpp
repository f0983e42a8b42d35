// The scheduler's side of the workers: starting them, handing out jobs, cancelling and retiring.
#pragma once

#include "pg_trickle/scheduler/shared.hpp"

namespace pg_trickle::scheduler {

struct Completion {
  Job job;
  Report report;
  policy::Duration elapsed;
};

class WorkerPool {
 public:
  // False if no worker can take the job yet; room is then being made for it.
  bool assign(const Job& job, policy::Instant now);
  // The jobs that have ended, well or badly, since the last call.
  std::vector<Completion> collect(policy::Instant now);
  // Cancels the jobs that are past their deadline or in the way of someone's lock request.
  void supervise(policy::Instant now);
  // Ends the database's workers, busy or not.
  void stop_workers(Oid database);

  [[nodiscard]] std::set<Oid> databases() const;
  [[nodiscard]] bool busy() const;
  [[nodiscard]] policy::Duration age_of_oldest_refresh(policy::Instant now) const;
  // When the server last had no process to give us.
  [[nodiscard]] policy::Instant no_process_at() const { return no_process_at_; }

  // Ends the workers of a scheduler that is exiting.
  static void terminate_all();

 private:
  struct Worker {
    BackgroundWorkerHandle* handle = nullptr;
    Oid database = InvalidOid;
    policy::Instant launched;
    // When its job began or, without one, ended.
    policy::Instant since;
    std::optional<Job> job;
    bool leaving = false;
  };

  bool launch(const Job& job, policy::Instant now);
  void hand_over(size_t index, const Job& job, policy::Instant now);
  void make_room(policy::Instant now);
  void retire(size_t index);

  // By the index of their slots.
  std::map<size_t, Worker> workers_;
  policy::Instant no_process_at_;
};

}  // namespace pg_trickle::scheduler
