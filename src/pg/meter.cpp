#include "pg_trickle/pg/meter.hpp"

#include <ctime>

#include "pg_trickle/pg/compat.hpp"

namespace pg_trickle::pg {
namespace {

Bill used_by_process() { return {Meter::cpu_seconds(), static_cast<int64>(pgWalUsage.wal_bytes)}; }

int64 rows_returned_by(Oid relid) {
  return DatumGetInt64(PG(DirectFunctionCall1(pg_stat_get_xact_tuples_returned, ObjectIdGetDatum(relid))));
}

// InvalidOid for any other node.
Oid scanned_by(const Plan& plan, PlanState& node) {
  switch (plan.type) {
    case T_SeqScan:
      return RelationGetRelid(reinterpret_cast<ScanState&>(node).ss_currentRelation);
    case T_IndexScan:
      return reinterpret_cast<const IndexScan&>(plan).indexid;
    case T_IndexOnlyScan:
      return reinterpret_cast<const IndexOnlyScan&>(plan).indexid;
    case T_BitmapIndexScan:
      return reinterpret_cast<const BitmapIndexScan&>(plan).indexid;
    default:
      return InvalidOid;
  }
}

}  // namespace

Bill& Bill::operator+=(const Bill& more) {
  cpu_seconds += more.cpu_seconds;
  wal_bytes += more.wal_bytes;
  rows_read += more.rows_read;
  return *this;
}

double Meter::cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

Meter::Meter() : before_(used_by_process()) {}

Bill Meter::read() const {
  const Bill now = used_by_process();
  Bill used{now.cpu_seconds - before_.cpu_seconds, now.wal_bytes - before_.wal_bytes};
  // A relation that has been dropped since may have lost its count.
  for (const auto& [relid, before] : rows_before_)
    used.rows_read += std::max<int64>(rows_returned_by(relid) - before, 0);
  return used;
}

bool Meter::watch_scans(PlanState* node, void* meter) {
  entry([&] {
    std::map<Oid, int64>& before = static_cast<Meter*>(meter)->rows_before_;
    const Oid relid = scanned_by(*node->plan, *node);
    if (relid != InvalidOid && !before.contains(relid)) before[relid] = rows_returned_by(relid);
  });
  const auto walker = reinterpret_cast<compat::Walker>(reinterpret_cast<void (*)()>(watch_scans));
  return planstate_tree_walker(node, walker, meter);
}

}  // namespace pg_trickle::pg
