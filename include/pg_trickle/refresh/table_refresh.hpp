// One stream table's part in a refresh: what it has missed, and how best to catch up.
#pragma once

#include "pg_trickle/refresh/stages.hpp"

namespace pg_trickle::refresh {

class TableRefresh {
 public:
  // Before the snapshot, holding the table's Refresh lock. Locks the sources and repairs derived objects.
  TableRefresh(const catalog::Definition& definition, const Request& request);
  // False if partitions have changed since, so that it must be made again.
  [[nodiscard]] bool is_current() const;
  // On the active snapshot. Only the table that was asked for may queue its changes.
  Outcome run(bool asked_for);
  // Whether it has caught a function out only after relying on it, so that a rebuild must follow at once.
  [[nodiscard]] bool was_misled() const {
    return work_.method != Work::Rebuild && lasting_gap_ &&
           lasting_gap_->cause == catalog::Gap::FalseImmutable;
  }

 private:
  void save_state(const Done& done);
  void prepare_captures();
  void check_writes_in_progress(capture::SourceId source);
  [[nodiscard]] bool has_other_partitions(capture::SourceId source) const;
  void find_work();
  std::set<Oid> choose_stored_sources();
  void look_at_source(int number);
  void rebuild(const catalog::Gap& gap);
  [[nodiscard]] bool is_worth_timing() const;
  void choose_by_cost();
  [[nodiscard]] bool applied_large_delta(const Done& done) const;
  void learn_costs(const Done& done, double milliseconds);
  void record(const Done& done);

  const Request& request_;
  TimestampTz started_ = GetCurrentTimestamp();
  std::shared_ptr<Compiled> compiled_;
  State state_;
  Work work_;
  std::string reason_;
  std::set<capture::SourceId> unwatched_;    // sources that may change unseen after the snapshot
  std::optional<catalog::Gap> lasting_gap_;  // one that this refresh cannot close
  bool has_events_ = false;
  bool reads_unstored_rows_ = false;  // of an IMMEDIATE source, in a stage that is recomputed
  int64 pending_rows_ = 0;
  double largest_share_ = 0;  // of a source's rows that changed
};

}  // namespace pg_trickle::refresh
