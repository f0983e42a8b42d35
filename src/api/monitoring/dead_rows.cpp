// Finds what keeps the dead rows of stream tables and stages from being vacuumed.
#include "pg_trickle/api/monitoring/monitoring.hpp"

#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/refresh/reconcile.hpp"

namespace pg_trickle::api {
namespace {

// Those with more dead rows than live ones, and enough to matter.
constexpr const char* kBloated = R"(
    SELECT stream_table, sum(pg_stat_get_dead_tuples(relid)),
           max(greatest(pg_stat_get_last_vacuum_time(relid), pg_stat_get_last_autovacuum_time(relid)))
    FROM (VALUES {}) stored(stream_table, relid)
    WHERE pg_stat_get_dead_tuples(relid) > greatest(pg_stat_get_live_tuples(relid), 1000)
    GROUP BY 1)";

// The oldest horizon, if it was there at that vacuum. A standby does not say since when it has had its
// horizon, so that must be an old one. A transaction that has written holds every database back, and the
// snapshots of others then repeat its horizon.
constexpr const char* kHolder = R"(
    WITH holders(age, since, words) AS (
      SELECT greatest(age(backend_xid), CASE WHEN datname = current_database() OR datid IS NULL THEN age(backend_xmin) END),
             xact_start,
             format(CASE WHEN datid IS NULL THEN 'a query on the standby that process %s serves'
                         ELSE 'the transaction of process %s' END, pid)
      FROM pg_stat_activity
      WHERE backend_type NOT IN ('autovacuum worker', 'parallel worker')
        AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
      UNION ALL
      SELECT age(transaction), prepared, format('the prepared transaction %L', gid) FROM pg_prepared_xacts
      UNION ALL
      SELECT age(xmin), NULL, format('the replication slot %I', slot_name) FROM pg_replication_slots)
    SELECT words FROM holders
    WHERE age > 0 AND coalesce(since < '{}', age > 10000)
    ORDER BY age DESC, since LIMIT 1)";

}  // namespace

std::map<Oid, std::string> why_not_vacuumed(const std::vector<TableStatus>& tables) {
  std::vector<std::string> stored;
  for (const TableStatus& table : tables) {
    const Oid own = table.definition.table;
    stored.push_back(fmt::format("({0}::oid, {0}::oid)", own));
    for (const Oid stage : refresh::stage_tables(table.definition))
      stored.push_back(fmt::format("({}::oid, {}::oid)", own, stage));
  }
  std::map<Oid, std::string> found;
  if (stored.empty() || RecoveryInProgress()) return found;
  // Others' transactions show when they began only to a privileged role. All that is passed on is public.
  const pg::RunAs observer(pg::store_owner());
  const pg::LocalSettings settings;
  pg::print_exactly(settings);
  for (const auto& bloated : pg::select_latest(fmt::format(kBloated, fmt::join(stored, ", ")))) {
    if (bloated[2].empty()) continue;
    for (const auto& holder : pg::select_latest(fmt::format(kHolder, bloated[2])))
      found[std::stoul(bloated[0])] = fmt::format("{} dead rows, kept by {}", bloated[1], holder[0]);
  }
  return found;
}

}  // namespace pg_trickle::api
