// Tables that were stream tables where they were dumped, and have come back without their definitions.
#include "pg_trickle/api/lifecycle/define.hpp"

#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/frozen/definition.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/reconcile.hpp"

namespace pg_trickle::api {

bool awaits_definition(Oid table) {
  const auto indexes = pg::forms<FormData_pg_index>(IndexRelationId, IndexIndrelidIndexId, {table});
  return (refresh::has_guard(table) || citus::has_lost_query(table) ||
          std::ranges::any_of(indexes, refresh::is_row_index, &FormData_pg_index::indexrelid)) &&
         refresh::could_take_definition(table);
}

bool can_be_adopted(Oid table) {
  return awaits_definition(table) || (frozen::has_guard(table) && refresh::could_take_definition(table));
}

bool lock_for_adopting(Oid table) {
  if (!can_be_adopted(table)) return false;
  require_owner(table);
  PG(LockRelationOid(table, AccessExclusiveLock));
  if (!can_be_adopted(table)) return false;
  citus::forget_description(table);
  return true;
}

std::set<Oid> tables_awaiting_definition() {
  const pg::RunAs caller(GetUserId());
  std::set<Oid> tables;
  for (const auto& row :
       pg::select_latest("SELECT tgrelid FROM pg_trigger WHERE tgfoid IN ('pgtrickle_store.guard'::regproc, "
                         "to_regproc('pgtrickle_store.distributed_definition')) UNION "
                         "SELECT indrelid FROM pg_index JOIN pg_class ON oid = indexrelid "
                         "WHERE starts_with(relname, 'pgtrickle_')")) {
    if (const Oid table = std::stoul(row[0]); awaits_definition(table)) tables.insert(table);
  }
  return tables;
}

}  // namespace pg_trickle::api
