// Keeps stream tables in step with users' DDL, at the end of each statement.
#include "pg_trickle/api/ddl/columns.hpp"
#include "pg_trickle/api/ddl/statements.hpp"
#include "pg_trickle/capture/buffer.hpp"
#include "pg_trickle/catalog/definition_writer.hpp"
#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/frozen/definition.hpp"
#include "pg_trickle/maintenance/at_commit.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/refresh/reconcile.hpp"

namespace pg_trickle::api {
namespace {

using fmt::format;

// Even where the types come out the same, these can change every value.
bool replaces_columns(Node* statement) {
  return IsA(statement, AlterTableStmt) &&
         std::ranges::any_of(pg::items<AlterTableCmd>(castNode(AlterTableStmt, statement)->cmds),
                             [](const AlterTableCmd* step) {
                               return step->subtype == AT_AlterColumnType || step->subtype == AT_DropColumn;
                             });
}

bool changes_partitions(Node* statement) {
  return IsA(statement, AlterTableStmt) &&
         std::ranges::all_of(
             pg::items<AlterTableCmd>(castNode(AlterTableStmt, statement)->cmds),
             [](const AlterTableCmd* step) { return step->def != nullptr && IsA(step->def, PartitionCmd); });
}

void follow_columns(const catalog::Definition& definition, Node* statement) {
  const std::vector<OutputColumn> table = columns_of(definition.table);
  const std::vector<OutputColumn> query = columns_of(definition.query_view);
  if (replaces_columns(statement) ||
      !std::ranges::equal(table, query, {}, &OutputColumn::type, &OutputColumn::type) ||
      PG(get_rel_persistence(definition.table)) != RELPERSISTENCE_PERMANENT) {
    refuse_reshaping(definition.table);
  }
  if (table != query && !definition.frozen_where.empty()) {
    catalog::Definition renamed = definition;
    renamed.frozen_where = frozen::renamed_condition(definition);
    catalog::store_properties(renamed);
    frozen::ensure_guard(renamed);
  }
  for (size_t i = 0; i < table.size(); ++i) {
    if (table[i].name == query[i].name) continue;
    pg::execute_as_store_owner(format("ALTER VIEW {} RENAME {} TO {}",
                                      pg::relation_name(definition.query_view), query[i].name,
                                      table[i].name));
  }
}

const EventTriggerData& event_of(FunctionCallInfo fcinfo) {
  if (CALLED_AS_EVENT_TRIGGER(fcinfo)) return *reinterpret_cast<EventTriggerData*>(fcinfo->context);
  throw pg::Error(ERRCODE_E_R_I_E_EVENT_TRIGGER_PROTOCOL_VIOLATED,
                  "only pg_trickle's event triggers may call this function");
}

// Nobody may read a query's view, and every writer must be able to call the capture functions.
void restore_privileges(const GrantStmt& change) {
  if (change.is_grant && change.objtype == OBJECT_TABLE) {
    for (Node* object : pg::items(change.objects)) {
      const bool whole_store = IsA(object, String) && std::strcmp(strVal(object), pg::kStoreSchema) == 0;
      const Oid relid =
          IsA(object, RangeVar) ? PG(RangeVarGetRelid(castNode(RangeVar, object), NoLock, true)) : InvalidOid;
      if (PG(get_rel_namespace(relid)) == pg::store_schema() && PG(get_rel_relkind(relid)) == RELKIND_VIEW)
        pg::revoke_all(relid);
      for (const auto& definition :
           whole_store ? catalog::all_definitions() : std::vector<catalog::Definition>{})
        pg::revoke_all(definition.query_view);
    }
  } else if (!change.is_grant && (change.objtype == OBJECT_FUNCTION || change.objtype == OBJECT_ROUTINE)) {
    const pg::RunAs store_owner(pg::store_owner());
    if (pg::select_latest("SELECT FROM pg_proc WHERE pronamespace = 'pgtrickle_store'::regnamespace "
                          "AND NOT has_function_privilege('public', oid, 'EXECUTE')")
            .empty())
      return;
    pg::execute_as_store_owner("GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA pgtrickle_store TO PUBLIC");
  }
}

void follow_database(bool updated) {
  for (const catalog::Definition& definition : catalog::all_definitions()) {
    refresh::match_publications(definition);
    if (!updated) continue;
    refresh::hide_stages(definition);
    pg::revoke_all(definition.query_view);
    catalog::announce_definition(definition.table);
  }
}

// So that the very next write needs no room where the table was.
void move_buffers_with(Oid table) {
  for (const Oid source : pg::with_ancestors(table)) {
    for (const bool only : {false, true}) {
      const auto capture = capture::find_capture({source, only});
      if (capture && !capture::is_well_placed(*capture))
        maintenance::start_capture_at_commit(capture->source);
    }
  }
}

// A column goes with its type or collation. Only ALTER TABLE names the table itself.
void refuse_cascading_into_frozen_rows(const Node& statement) {
  if (statement.type == T_AlterTableStmt || pg::store_relation("history_key") == InvalidOid) return;
  const pg::RunAs store_owner(pg::store_owner());
  for (const auto& row :
       pg::select_latest("SELECT objid, object_identity FROM pg_event_trigger_dropped_objects() "
                         "WHERE classid = 'pg_class'::regclass AND objsubid > 0")) {
    const Oid table = std::stoul(row[0]);
    if (!frozen::has_guard(table) || !pg::may_have_rows(table)) continue;
    throw pg::Error(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST,
                    format("cannot drop column {}, since it holds frozen values", row[1]), "",
                    format("First give {} a query with another type for it, or truncate or drop that table.",
                           pg::relation_name(table)));
  }
}

// A restore creates the guard last.
void warn_if_undefined(Oid table) {
  if (!refresh::lacks_definition(table) && !citus::has_lost_query(table)) return;
  pg::warn(format("stream table {} has no definition, and will not be refreshed", pg::relation_name(table)),
           "A dump of chosen tables or schemas does not carry definitions.",
           "Give it its query again with pgtrickle.create_or_replace_stream_table().");
}

}  // namespace

// Also how a restore, which knows nothing of our dependencies, gets them back.
PG_TRICKLE_FUNCTION(after_ddl) {
  const EventTriggerData& event = event_of(fcinfo);
  // Our own DDL runs restricted.
  if (InSecurityRestrictedOperation() || pg::store_schema() == InvalidOid) return 0;
  if (IsA(event.parsetree, GrantStmt)) restore_privileges(*castNode(GrantStmt, event.parsetree));
  // Nothing else tells other sessions that the version of its aggregates has changed.
  if (IsA(event.parsetree, AlterExtensionStmt)) PG(CacheInvalidateCatalog(ProcedureRelationId));
  const bool updated = IsA(event.parsetree, AlterExtensionStmt) &&
                       std::strcmp(castNode(AlterExtensionStmt, event.parsetree)->extname, "pg_trickle") == 0;
  if (updated || event.tag == CMDTAG_CREATE_PUBLICATION || event.tag == CMDTAG_ALTER_PUBLICATION)
    follow_database(updated);
  if (IsA(event.parsetree, CreateTrigStmt))
    citus::reclaim_parts(
        PG(RangeVarGetRelid(castNode(CreateTrigStmt, event.parsetree)->relation, NoLock, true)));
  const pg::RunAs store_owner(pg::store_owner());
  const pg::TextRows touched = pg::select_latest(
      "SELECT DISTINCT coalesce(tgrelid, objid) FROM pg_event_trigger_ddl_commands() "
      "LEFT JOIN pg_trigger ON classid = 'pg_trigger'::regclass AND oid = objid "
      "WHERE classid IN ('pg_class'::regclass, 'pg_trigger'::regclass)");
  for (const auto& row : touched) {
    const Oid relid = std::stoul(row[0]);
    if (event.tag == CMDTAG_ALTER_TABLE && !changes_partitions(event.parsetree)) move_buffers_with(relid);
    // A dump of 0.87.0 restores a stage with its rows and without row security. Making its guard has locked
    // it.
    if (event.tag == CMDTAG_CREATE_TRIGGER && PG(get_rel_namespace(relid)) == pg::store_schema())
      pg::set_flag(relid, &FormData_pg_class::relrowsecurity);
    const Oid described = catalog::table_described_by(relid);
    // This session has seen the restored table without its definition.
    if (described != InvalidOid && !catalog::find_definition(described)) {
      PG(CacheInvalidateRelcacheByRelid(described));
      PG(CommandCounterIncrement());
    }
    const auto definition = catalog::find_definition(described != InvalidOid ? described : relid);
    if (!definition) {
      if (event.tag == CMDTAG_CREATE_TRIGGER) warn_if_undefined(relid);
      continue;
    }
    follow_columns(*definition, event.parsetree);
    refresh::adopt_store_objects(*definition);
    if (definition->rewrite) catalog::replan_readers_of_sources(*definition);
    catalog::announce_definition(definition->table);
  }
  return 0;
}

// A stream table whose query goes, goes too, unless it has frozen rows. One without a guard is being dropped
// piece by piece by a restore.
PG_TRICKLE_FUNCTION(after_drop) {
  const EventTriggerData& event = event_of(fcinfo);
  for (const Oid table : take_orphans()) {
    if (pg::store_relation("history_key") == InvalidOid || catalog::find_definition(table)) continue;
    state::forget(table);
    maintenance::narrow_at_commit();
    catalog::announce_definition(table);
    if (!refresh::has_guard(table) || citus::will_restore_definition(table) || frozen::outlive_query(table))
      continue;
    citus::settle_partials(table);
    pg::notice("drop cascades to stream table " + pg::relation_name(table));
    pg::execute_as_store_owner(format("DROP TABLE {} CASCADE", pg::relation_name(table)));
  }
  refuse_cascading_into_frozen_rows(*event.parsetree);
  return 0;
}

}  // namespace pg_trickle::api
