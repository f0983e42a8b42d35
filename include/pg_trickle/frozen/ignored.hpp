// Counts the inserts and updates that came too late for their rows, so that a backfill does not go unnoticed.
// Deletes are not counted: retention makes them as a matter of course.
#pragma once

#include "pg_trickle/changes/change_source.hpp"
#include "pg_trickle/frozen/keys.hpp"

namespace pg_trickle::frozen {

struct IgnoredChanges {
  int64 total = 0;
  // Those since the user last recomputed or accepted their rows, or since a day went by without any.
  int64 recent = 0;
  TimestampTz last_at = 0;
  // The range of their rows, in one column of the stream table; empty if there is none to give. A new
  // query may number the columns differently.
  std::string column{};
  Oid type = InvalidOid;
  std::string lowest{}, highest{};

  // That range as a condition; empty if there is none.
  [[nodiscard]] std::string rows(Oid table) const;
};

IgnoredChanges find_ignored_changes(Oid table);

// These need the table's Refresh lock.
struct ChangesToJudge {
  int source;  // its rows must tell their keys
  const changes::ChangeSource& changes;
  Period period;
  bool may_close;  // an update that makes a row meet the condition is applied
};
// As the owner.
void count_ignored_changes(const Keys& keys, const ChangesToJudge& pending);
// Clears the recent ones.
void accept_ignored_changes(Oid table);
// The same, if the recomputed rows are sure to include theirs. As the owner.
void settle_ignored_changes(Oid table, const analyze::Condition& recomputed);

}  // namespace pg_trickle::frozen
