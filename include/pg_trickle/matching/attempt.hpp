// The application's statement must not fail or wait for the sake of a table that it does not name.
#pragma once

#include "pg_trickle/matching/obstacle.hpp"
#include "pg_trickle/pg/lock.hpp"

namespace pg_trickle::matching {

// Runs `body` in a sub-transaction, and gives it up at an error of its own or at a lock that is taken.
inline Obstacle attempt(const std::function<void()>& body) {
  // Setting it in the ordinary way would cost more than most matches.
  struct Impatient {
    int timeout = std::exchange(LockTimeout, 1);
    ~Impatient() { LockTimeout = timeout; }
  } const impatient;
  try {
    pg::in_subtransaction(body);
  } catch (const pg::Error& error) {
    if (pg::is_lock_failure(error)) return {Obstacle::Locked};
    if (!pg::is_query_error(error)) throw;
    const char* message = error.what();
    pg::call([&] { elog(DEBUG1, "pg_trickle gave up answering a query from a stream table: %s", message); });
    return {Obstacle::Failed, unpack_sql_state(error.sqlstate())};
  }
  return {};
}

}  // namespace pg_trickle::matching
