// What the monitoring functions know of a stream table.
#pragma once

#include "pg_trickle/refresh/compiled.hpp"
#include "pg_trickle/refresh/freshness.hpp"
#include "pg_trickle/scheduler/records.hpp"

namespace pg_trickle::api {

struct TableStatus {
  catalog::Definition definition;
  std::string name;
  refresh::Freshness freshness;
  scheduler::Record record;
  // Empty for a table that is paused or manual.
  std::optional<policy::Duration> target_lag;
  // Empty for a table that is not populated.
  std::optional<policy::Duration> staleness;
  // Which upstream table no refresh of this one will bring up to date, and what to do; empty if none.
  std::string upstream_hold;

  [[nodiscard]] std::string_view status() const;
  // Why the table is behind and what to do about it; empty if it is not.
  [[nodiscard]] std::string stale_reason() const;
  // The message can quote data, so anyone but the owner gets only the SQLSTATE.
  [[nodiscard]] std::string last_error() const;
  [[nodiscard]] bool waits_for_capture() const {
    return !definition.suspended && !freshness.capture_wait.empty();
  }
  // Further behind than its schedule explains.
  [[nodiscard]] bool late() const;
};

// Owners may watch the plans, history and sources of their own tables, and pg_monitor those of all.
bool may_watch(Oid table);
// Whoever may read a table may also know how current it is.
bool may_see_status(Oid table);
// The tables whose status the user may see, by name.
std::vector<TableStatus> watched_tables();

// When the newest refresh that completed ended; 0 if the history has none.
TimestampTz last_refresh_at(Oid table);

// Of the newest one that had work, as the current user may see it.
std::string last_refresh_reason(Oid table);

// Why the reads of an IMMEDIATE table keep running its query, and what to do; empty if they do not.
std::string why_reads_run_query(const catalog::Definition& definition);

// Runs `body` in a sub-transaction, and rolls that back.
void tentatively(const std::function<void()>& body);
// Gives `use` the plan that a stream table with this query would have. It changes nothing.
void with_draft(Query* query, catalog::Mode mode, const std::function<void(const refresh::Compiled&)>& use);

// The server's counts for a source's tables.
struct SourceWrites {
  explicit SourceWrites(capture::SourceId source);

  double inserts = 0;  // but for those that were likely its first load
  double updates = 0;
  double in_place = 0;
  double deletes = 0;
};

// The tables whose many dead rows have outlasted a vacuum: how many, and what keeps them.
std::map<Oid, std::string> why_not_vacuumed(const std::vector<TableStatus>& tables);

struct IndexAdvice {
  std::map<std::string, std::string> reasons;  // by CREATE INDEX statement
  std::vector<std::string> not_needed;
};
// Asking the owner's other stream tables locks what they read.
enum class AdviceFor { OneTable, OwnersTables };
IndexAdvice index_advice(const refresh::Compiled& compiled, AdviceFor whom);

}  // namespace pg_trickle::api
