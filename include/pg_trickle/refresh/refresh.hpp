// Refreshing a stream table. Every function here runs inside a transaction and throws pg::Error.
#pragma once

#include "pg_trickle/catalog/definition.hpp"

namespace pg_trickle::refresh {

struct Request {
  // A scheduled refresh records nothing when there is nothing to do, and queues a progressive table's
  // changes instead of applying them.
  bool scheduled = false;
  // Reads the upstream stream tables as they stand. See independent_steps().
  bool alone = false;
  // The table has just been given its query, and the caller sees to its row security.
  bool defining = false;
  // Called before a table is recomputed, with how long that took the last time.
  std::function<void(double seconds)> before_recompute;
  // Called after each batch with the table being refreshed and the rows applied to it so far.
  std::function<void(Oid table, int64 rows)> after_batch;
  // Scheduled only: is given each step of an upstream table's refresh, which returns false if it fails. The
  // table is read as it stands if the step fails or is not run.
  std::function<void(Oid table, const std::function<bool()>& step)> try_upstream;
  // Called last, on the refresh's snapshot, as the table's owner and under its pinned settings.
  std::function<void()> on_snapshot;
};

enum class Outcome {
  Refreshed,
  // The same, by deltas so large that their size decided the cost.
  AppliedLargeDelta,
  NothingToDo,
  // Progressive: commit, then call apply_queued_batch() in a transaction each until it returns false.
  Queued,
  // Scheduled only: someone else is refreshing this table or one upstream, or it is being restored.
  Busy,
  // No longer a stream table; or, if scheduled, paused.
  Gone,
};

// Refreshes `table` and the stream tables upstream of it, on one snapshot. Lock waits obey lock_timeout.
Outcome refresh(Oid table, const Request& request);

// A table that reads nothing but one stream table is right on that one's snapshot, whenever it is refreshed.
// So a schedule can take these in turn, with a transaction each, and a slow reader holds no upstream table
// back. All but the first are refreshed alone; the last is `table`.
std::vector<Oid> independent_steps(Oid table);

// Whether a refresh of a table of `owner` takes in this one, which it reads.
bool is_refreshed_for(const std::optional<catalog::Definition>& upstream, Oid owner);

// Applies the next batch of a progressive refresh. False when none is left or the table is busy.
bool apply_queued_batch(Oid table);

}  // namespace pg_trickle::refresh
