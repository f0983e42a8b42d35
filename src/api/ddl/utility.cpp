// The utility statements that need something of us before or after they run.
#include "pg_trickle/api/ddl/statements.hpp"

#include "pg_trickle/capture/writer.hpp"
#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/maintenance/vacuum.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/result_set.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/refresh/consent.hpp"
#include "pg_trickle/refresh/reconcile.hpp"

extern "C" {
#include <parser/parse_type.h>
}

PG_TRICKLE_EXPORT Datum pg_trickle_refresh_stream_table(FunctionCallInfo fcinfo);

namespace pg_trickle::api {
namespace {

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

// False unless it names a stream table. No refresh keeps readers out, so CONCURRENTLY adds nothing.
bool refresh_as_materialized_view(const RefreshMatViewStmt& statement) {
  PG(AcceptInvalidationMessages());
  const Oid table = PG(RangeVarGetRelid(statement.relation, NoLock, true));
  if (PG(get_rel_relkind(table)) != RELKIND_RELATION ||
      !(catalog::find_definition(table) || citus::find_distributed(table)))
    return false;
  if (statement.skipData) {
    throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED,
                    fmt::format("cannot refresh stream table {} WITH NO DATA", pg::relation_name(table)),
                    "Its readers would get no rows, where those of a materialized view get an error.",
                    "To empty it, pause it with pgtrickle.pause_stream_table() and TRUNCATE it.");
  }
  const Datum name = pg::text_datum(pg::relation_name(table));
  PG(DirectFunctionCall1(pg_trickle_refresh_stream_table, name));
  return true;
}

// No event trigger fires for it, and it hands over the stages together with their table.
void after_reassign_owned() {
  for (const state::State& state : state::all_states()) {
    const auto definition = catalog::find_definition(state.table);
    if (definition && state.frontier && state.owner != pg::relation_owner(state.table))
      refresh::drop_stages(*definition);
  }
}

// Whether a call with those types would reach a function of ours, which takes its defaults for the rest.
bool names_our_function(const ObjectWithArgs& function) {
  if (list_length(function.objname) != 2 || std::strcmp(strVal(linitial(function.objname)), "pgtrickle") != 0)
    return false;
  const auto* found = PG(FuncnameGetCandidates(function.objname, list_length(function.objargs), NIL, false,
                                               /*expand_defaults=*/true, false, /*missing_ok=*/true));
  if (found == nullptr || found->ndargs == 0) return false;
  const Oid* expected = found->args;
  return std::ranges::all_of(pg::items<TypeName>(function.objargs), [&](const TypeName* type) {
    return PG(LookupTypeNameOid(nullptr, type, true)) == *expected++;
  });
}

// A dump's privileges name a function by the parameters that it had in that release.
[[gnu::cold]] Node* with_current_parameters(GrantStmt* dumped) {
  GrantStmt* change = pg::copy(dumped);
  for (Node* object : pg::items(change->objects)) {
    if (!IsA(object, ObjectWithArgs) || !names_our_function(*castNode(ObjectWithArgs, object))) continue;
    auto* function = castNode(ObjectWithArgs, object);
    function->objargs = function->objfuncargs = NIL;
    function->args_unspecified = true;
  }
  return pg::node(change);
}

// A restore does this after the guards, which let the scheduler in. A new plan may have no such stage by
// then.
bool hides_stage(const AlterTableStmt& statement) {
  return list_length(statement.cmds) == 1 &&
         linitial_node(AlterTableCmd, statement.cmds)->subtype == AT_EnableRowSecurity &&
         PG(is_in_store(statement.relation));
}

// The statements that a stream table's query can stand in the way of, or that concern its sources' tables.
[[gnu::cold]] void run_ddl(Node* statement, void (*run)(Node*, void*), void* argument) {
  pg::entry([&] {
    if (IsA(statement, VacuumStmt))
      statement = pg::node(maintenance::without_segments(castNode(VacuumStmt, statement)));
    if (statement == nullptr) return;
    if (IsA(statement, AlterTableStmt) && hides_stage(*castNode(AlterTableStmt, statement))) {
      statement = pg::copy(statement);
      castNode(AlterTableStmt, statement)->missing_ok = true;
    }
    const auto execute = [&](Node* chosen) {
      following_tables(chosen, [&] { naming_stream_tables([&] { PG(run(chosen, argument)); }); });
    };
    IsA(statement, AlterTableStmt) ? alter_table(castNode(AlterTableStmt, statement), execute)
                                   : execute(statement);
  });
}

}  // namespace

[[gnu::hot]] void around_utility(Node* statement, QueryCompletion* completion, void (*run)(Node*, void*),
                                 void* argument) {
  // Our materialized views hold bookkeeping, which a job that refreshes them all would lock and wipe.
  if (IsA(statement, RefreshMatViewStmt) && is_in_store(castNode(RefreshMatViewStmt, statement)->relation))
    return;
  if (IsA(statement, RefreshMatViewStmt) &&
      pg::entry([&] { return refresh_as_materialized_view(*castNode(RefreshMatViewStmt, statement)); }))
    return;
  if (IsA(statement, CopyStmt) && castNode(CopyStmt, statement)->is_from) {
    capture::Batch* copied = capture::begin_copy();
    const auto rows = pg::entry([&] { return copy_padded_rows(*castNode(CopyStmt, statement)); });
    if (!rows) run(statement, argument);
    if (rows && completion != nullptr) SetQueryCompletion(completion, CMDTAG_COPY, *rows);
    return capture::end_copy(copied);
  }
  if (IsA(statement, RenameStmt) || IsA(statement, AlterObjectSchemaStmt)) {
    run(statement, argument);
    return IsBinaryUpgrade || creating_extension ? void() : pg::entry(refresh::follow_renaming);
  }
  if (IsA(statement, GrantStmt) && castNode(GrantStmt, statement)->objtype == OBJECT_FUNCTION)
    return run(pg::entry([&] { return with_current_parameters(castNode(GrantStmt, statement)); }), argument);
  if (IsA(statement, ReassignOwnedStmt)) {
    run(statement, argument);
    return pg::entry(after_reassign_owned);
  }
  if (IsA(statement, AlterTableStmt) || IsA(statement, DropStmt) || IsA(statement, DropOwnedStmt) ||
      IsA(statement, VacuumStmt) || IsA(statement, ClusterStmt) ||
      (IsA(statement, CreateStmt) && castNode(CreateStmt, statement)->partbound != nullptr))
    return run_ddl(statement, run, argument);
  if (!dumps_stage(statement)) return run(statement, argument);
  const int settings = NewGUCNestLevel();
  set_config_option("row_security", "on", PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
  run(statement, argument);
  AtEOXact_GUC(false, settings);
}

}  // namespace pg_trickle::api
