#include "pg_trickle/api/ddl.hpp"

#include "pg_trickle/api/define.hpp"
#include "pg_trickle/capture/buffer.hpp"
#include "pg_trickle/capture/recorder.hpp"
#include "pg_trickle/capture/triggers.hpp"
#include "pg_trickle/capture/writer.hpp"
#include "pg_trickle/catalog/format.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/commit.hpp"
#include "pg_trickle/refresh/pipeline.hpp"
#include "pg_trickle/refresh/reconcile.hpp"

namespace pg_trickle::api {
namespace {

using fmt::format;

ProcessUtility_hook_type next_utility_hook = nullptr;
object_access_hook_type next_object_hook = nullptr;
// Stream tables whose query the current statement has dropped.
std::set<Oid>* orphans = nullptr;

void add_with_ancestors(Oid table, std::set<Oid>& found) {
  if (!found.insert(table).second) return;
  pg::scan(InheritsRelationId, InheritsRelidSeqnoIndexId, {table}, nullptr, [&](Relation, HeapTuple tuple) {
    add_with_ancestors(pg::form<FormData_pg_inherits>(tuple)->inhparent, found);
  });
}

// A table can join a tree, take writes that no trigger of ours sees, and leave again between two refreshes.
void on_inheritance_change(Oid child, Oid parent) {
  if (pg::store_schema() == InvalidOid || PG(get_rel_relkind(parent)) == RELKIND_PARTITIONED_INDEX) return;
  for (const Oid table : {child, parent}) {
    if (!catalog::find_definition(table)) continue;
    throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED,
                    format("stream table {} cannot be a partition or take part in inheritance",
                           pg::relation_name(table)));
  }
  // A new table's own row is not visible yet.
  bool temporary = false;
  pg::scan(RelationRelationId, ClassOidIndexId, {child}, SnapshotSelf, [&](Relation, HeapTuple tuple) {
    temporary = pg::form<FormData_pg_class>(tuple)->relpersistence == RELPERSISTENCE_TEMP;
  });
  if (temporary) return;
  std::set<Oid> affected;
  add_with_ancestors(parent, affected);
  for (const Oid table : affected) {
    if (!capture::find_capture({table})) continue;
    capture::mark_gap({table});
    refresh::start_capture_at_commit({table});
  }
}

// Within the transaction that made a trigger, its catalog version does not show that it was switched off and
// on.
void on_trigger_change(Oid oid) {
  // Our own DDL runs restricted, as the store's owner.
  if (InSecurityRestrictedOperation() && GetUserId() == pg::store_owner()) return;
  pg::scan(TriggerRelationId, TriggerOidIndexId, {oid}, SnapshotSelf, [](Relation, HeapTuple tuple) {
    const auto* trigger = pg::form<FormData_pg_trigger>(tuple);
    if (PG(get_func_namespace(trigger->tgfoid)) != pg::store_schema()) return;
    if (trigger->tgisinternal) return capture::mark_gap(capture::source_named_in(NameStr(trigger->tgname)));
    const Oid stream_table = catalog::stream_table_of(trigger->tgrelid);
    const bool is_stage = PG(get_rel_namespace(trigger->tgrelid)) == pg::store_schema();
    refresh::record_gap(is_stage ? stream_table : trigger->tgrelid, "a write guard was switched off");
  });
}

void check_constraint(const FormData_pg_constraint& constraint, Oid stream_table) {
  // A refresh may apply a change as a delete and an insert, which such an action would pass on to the
  // application's rows. In the other direction, the guard would refuse the action, and with it the
  // application.
  const auto writes = [](char action) {
    return action != FKCONSTR_ACTION_NOACTION && action != FKCONSTR_ACTION_RESTRICT;
  };
  if (constraint.contype == CONSTRAINT_FOREIGN &&
      (writes(constraint.confdeltype) || writes(constraint.confupdtype))) {
    throw pg::Error(ERRCODE_INVALID_FOREIGN_KEY,
                    format("a foreign key to or from stream table {} cannot change rows",
                           pg::relation_name(stream_table)),
                    "Only refreshes change a stream table, and they may delete a row and insert it again.",
                    "Leave out CASCADE, SET NULL and SET DEFAULT, or put the key on a source table.");
  }
  if (!constraint.condeferred) return;
  throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED,
                  format("constraint \"{}\" cannot be deferred, since it involves stream table {}",
                         NameStr(constraint.conname), pg::relation_name(stream_table)),
                  "A refresh runs as the table's owner, and may leave no check to run after it.",
                  "Leave out INITIALLY DEFERRED.");
}

void on_constraint_change(Oid oid) {
  pg::scan(ConstraintRelationId, ConstraintOidIndexId, {oid}, SnapshotSelf, [](Relation, HeapTuple tuple) {
    const auto* constraint = pg::form<FormData_pg_constraint>(tuple);
    if (constraint->contype != CONSTRAINT_FOREIGN && constraint->contype != CONSTRAINT_TRIGGER) return;
    for (const Oid table : {constraint->conrelid, constraint->confrelid}) {
      if (table != InvalidOid && (catalog::find_definition(table) || refresh::lacks_definition(table)))
        check_constraint(*constraint, table);
    }
  });
}

void on_relation_drop(Oid relid) {
  if (PG(get_rel_relkind(relid)) != RELKIND_VIEW || PG(get_rel_namespace(relid)) != pg::store_schema())
    return;
  if (const Oid table = catalog::stream_table_of(relid)) orphans->insert(table);
}

void on_object_access(ObjectAccessType access, Oid catalog, Oid object, int column, void* argument) {
  if (next_object_hook != nullptr) next_object_hook(access, catalog, object, column, argument);
  if (IsBinaryUpgrade) return;
  if (access == OAT_POST_ALTER && catalog == InheritsRelationId) {
    pg::entry(
        [&] { on_inheritance_change(object, static_cast<ObjectAccessPostAlter*>(argument)->auxiliary_id); });
  } else if ((access == OAT_POST_CREATE || access == OAT_POST_ALTER) && catalog == ConstraintRelationId) {
    pg::entry([&] { on_constraint_change(object); });
  } else if (access == OAT_POST_ALTER && catalog == TriggerRelationId) {
    pg::entry([&] { on_trigger_change(object); });
  } else if (access == OAT_DROP && catalog == RelationRelationId && column == 0 &&
             (static_cast<ObjectAccessDrop*>(argument)->dropflags & PERFORM_DELETION_INTERNAL) == 0) {
    pg::entry([&] { on_relation_drop(object); });
  }
}

bool is_in_store(const RangeVar* name) {
  // A buffer that a job has listed may be gone by now.
  if (name->schemaname != nullptr) return std::strcmp(name->schemaname, pg::kStoreSchema) == 0;
  const Oid store = get_namespace_oid(pg::kStoreSchema, true);
  return store != InvalidOid && get_rel_namespace(RelnameGetRelid(name->relname)) == store;
}

// As pg_dump does, with row security off. Stages are derived, so a dump needs none of their rows.
bool dumps_stage(Node* statement) {
  if (row_security) return false;
  if (IsA(statement, CopyStmt)) {
    const CopyStmt* copy = castNode(CopyStmt, statement);
    return !copy->is_from && copy->relation != nullptr && is_in_store(copy->relation);
  }
  if (!IsA(statement, DeclareCursorStmt)) return false;
  const Query* query = castNode(Query, castNode(DeclareCursorStmt, statement)->query);
  const Oid store = get_namespace_oid(pg::kStoreSchema, true);
  return list_length(query->rtable) == 1 && !query->hasSubLinks && store != InvalidOid &&
         get_rel_namespace(linitial_node(RangeTblEntry, query->rtable)->relid) == store;
}

// The server calls an object hook for every function that a statement uses, so a session gets ours only with
// its first DDL.
void on_utility(PlannedStmt* statement, const char* text, bool read_only, ProcessUtilityContext context,
                ParamListInfo parameters, QueryEnvironment* environment, DestReceiver* receiver,
                QueryCompletion* completion) {
  static bool hooked = false;
  if (!hooked && GetCommandLogLevel(statement->utilityStmt) == LOGSTMT_DDL) {
    next_object_hook = std::exchange(object_access_hook, on_object_access);
    hooked = true;
  }
  Node* command = statement->utilityStmt;
  // Our materialized views hold bookkeeping, which a job that refreshes them all would lock and wipe.
  if (IsA(command, RefreshMatViewStmt) && is_in_store(castNode(RefreshMatViewStmt, command)->relation))
    return;
  const int settings = dumps_stage(command) ? NewGUCNestLevel() : 0;
  if (settings != 0)
    set_config_option("row_security", "on", PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
  capture::Batch* copied =
      IsA(command, CopyStmt) && castNode(CopyStmt, command)->is_from ? capture::begin_copy() : nullptr;
  (next_utility_hook != nullptr ? next_utility_hook : standard_ProcessUtility)(
      statement, text, read_only, context, parameters, environment, receiver, completion);
  if (copied != nullptr) capture::end_copy(copied);
  if (settings != 0) AtEOXact_GUC(false, settings);
}

void follow_columns(const catalog::Definition& definition) {
  const std::vector<OutputColumn> table = columns_of(definition.table);
  const std::vector<OutputColumn> query = columns_of(definition.query_view);
  if (!std::ranges::equal(table, query, {}, &OutputColumn::type, &OutputColumn::type) ||
      PG(get_rel_persistence(definition.table)) != RELPERSISTENCE_PERMANENT) {
    throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED,
                    format("cannot change the columns or the persistence of stream table {}",
                           pg::relation_name(definition.table)),
                    "", "Change its query with pgtrickle.alter_stream_table().");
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

void adopt_all(bool updated) {
  for (const catalog::Definition& definition : catalog::all_definitions()) {
    refresh::adopt_store_objects(definition);
    if (!updated) continue;
    pg::revoke_all(definition.query_view);
    catalog::announce_definition(definition.table);
  }
}

// So that the very next write needs no room where the table was.
void move_buffers_with(Oid table) {
  std::set<Oid> sources;
  add_with_ancestors(table, sources);
  for (const Oid source : sources) {
    for (const bool only : {false, true}) {
      const auto capture = capture::find_capture({source, only});
      if (capture && !capture::is_well_placed(*capture)) refresh::start_capture_at_commit(capture->source);
    }
  }
}

// A restore creates the guard last.
void warn_if_undefined(Oid table) {
  if (!refresh::lacks_definition(table)) return;
  pg::warn(format("stream table {} has no definition, and will not be refreshed", pg::relation_name(table)),
           "A dump of chosen tables or schemas does not carry definitions.",
           "Give it its query again with pgtrickle.create_or_replace_stream_table().");
}

}  // namespace

void watch_ddl() {
  orphans = new std::set<Oid>;
  next_utility_hook = std::exchange(ProcessUtility_hook, on_utility);
}

// Also how a restore, which knows nothing of our dependencies, gets them back.
PG_TRICKLE_FUNCTION(after_ddl) {
  const EventTriggerData& event = event_of(fcinfo);
  // Our own DDL runs restricted.
  if (InSecurityRestrictedOperation() || pg::store_schema() == InvalidOid) return 0;
  if (IsA(event.parsetree, GrantStmt)) restore_privileges(*castNode(GrantStmt, event.parsetree));
  const bool updated = IsA(event.parsetree, AlterExtensionStmt) &&
                       std::strcmp(castNode(AlterExtensionStmt, event.parsetree)->extname, "pg_trickle") == 0;
  if (updated || event.tag == CMDTAG_CREATE_PUBLICATION || event.tag == CMDTAG_ALTER_PUBLICATION)
    adopt_all(updated);
  const pg::RunAs store_owner(pg::store_owner());
  const pg::TextRows touched = pg::select_latest(
      "SELECT DISTINCT coalesce(tgrelid, objid) FROM pg_event_trigger_ddl_commands() "
      "LEFT JOIN pg_trigger ON classid = 'pg_trigger'::regclass AND oid = objid "
      "WHERE classid IN ('pg_class'::regclass, 'pg_trigger'::regclass)");
  for (const auto& row : touched) {
    const Oid relid = std::stoul(row[0]);
    if (event.tag == CMDTAG_ALTER_TABLE) move_buffers_with(relid);
    const Oid described = catalog::table_described_by(relid);
    const auto definition = catalog::find_definition(described != InvalidOid ? described : relid);
    if (!definition) {
      if (event.tag == CMDTAG_CREATE_TRIGGER) warn_if_undefined(relid);
      continue;
    }
    follow_columns(*definition);
    refresh::adopt_store_objects(*definition);
    catalog::announce_definition(definition->table);
  }
  return 0;
}

// A stream table whose query goes, goes too. One without a guard is being dropped piece by piece by a
// restore.
PG_TRICKLE_FUNCTION(after_drop) {
  event_of(fcinfo);
  for (const Oid table : std::exchange(*orphans, {})) {
    if (pg::store_relation("history_key") == InvalidOid || catalog::find_definition(table)) continue;
    refresh::forget(table);
    refresh::settle_at_commit();
    catalog::announce_definition(table);
    if (!refresh::has_guard(table)) continue;
    pg::notice("drop cascades to stream table " + pg::relation_name(table));
    pg::execute_as_store_owner(format("DROP TABLE {} CASCADE", pg::relation_name(table)));
  }
  return 0;
}

PG_TRICKLE_FUNCTION(guard) {
  if (!CALLED_AS_TRIGGER(fcinfo))
    throw pg::Error(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED, "guard() is a trigger function");
  const auto* event = reinterpret_cast<TriggerData*>(fcinfo->context);
  const Oid table = RelationGetRelid(event->tg_relation);
  if (refresh::is_merging_into(table)) return 0;
  if (RelationGetNamespace(event->tg_relation) == pg::store_schema()) {
    refresh::record_gap(catalog::stream_table_of(table), "a stage was written to");
    return 0;
  }
  if (!catalog::find_definition(table)) return 0;
  if (!TRIGGER_FIRED_BY_TRUNCATE(event->tg_event)) {
    throw pg::Error(ERRCODE_WRONG_OBJECT_TYPE, "cannot change stream table " + pg::relation_name(table),
                    "It holds the result of its query.", "Change the tables that the query reads.");
  }
  refresh::record_gap(table, "the stream table was truncated");
  return 0;
}

}  // namespace pg_trickle::api
