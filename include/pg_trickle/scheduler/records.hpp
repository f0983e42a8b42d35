// What is known about each stream table's scheduling, in shared memory that grows with their number.
#pragma once

#include "pg_trickle/scheduler/shared.hpp"

namespace pg_trickle::scheduler {

struct Record {
  policy::TableKey key;
  // From the discovery. A paused table is manual here.
  policy::TableSpec spec;
  // From the scheduler.
  policy::Standing standing;
  int blocked_by_pid = 0;
  // From the workers.
  int consecutive_errors = 0;
  int64 failed_refreshes = 0;
  int last_sqlstate = 0;
  std::array<char, 512> last_error{};
  // After a failure, the refreshes of the tables that read this one leave it alone until then.
  policy::Instant rests_until;
};

// Empty also when the library is not preloaded.
std::optional<Record> find_record(policy::TableKey key);
// Does nothing if there is no such record. `change` runs under a lock and must not raise.
void update_record(policy::TableKey key, const std::function<void(Record&)>& change);

// Makes these the database's records, keeping what is known of those that stay.
void store_specs(Oid database, const std::map<Oid, policy::TableSpec>& specs);
std::map<Oid, policy::TableSpec> scheduled_specs(Oid database);

}  // namespace pg_trickle::scheduler
