// One stream table's part in a refresh: what it has missed, and how best to catch up.
#pragma once

#include "pg_trickle/refresh/assess.hpp"
#include "pg_trickle/refresh/costs.hpp"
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
  void find_work(Assessment& assessment);
  void add_changes(int number, Assessment::Source& source);
  std::set<Oid> choose_stored_sources();
  void choose(Work::Method method, const catalog::Reason& reason);
  void record(const Done& done);
  void save_state(const Done& done);

  const Request& request_;
  TimestampTz started_ = GetCurrentTimestamp();
  std::shared_ptr<Compiled> compiled_;
  State state_;
  Work work_;
  std::optional<catalog::Reason> reason_;    // for its method
  std::set<capture::SourceId> unwatched_;    // sources that may change unseen after the snapshot
  std::optional<catalog::Gap> lasting_gap_;  // one that this refresh cannot close
  bool has_events_ = false;
  bool reads_unstored_rows_ = false;  // of an IMMEDIATE source, in a stage that is recomputed
  ChangeSize size_;
};

}  // namespace pg_trickle::refresh
