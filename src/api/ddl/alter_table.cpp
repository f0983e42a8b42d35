// What a user's ALTER TABLE needs of us before it runs.
#include "pg_trickle/api/ddl/statements.hpp"

#include "pg_trickle/api/ddl/columns.hpp"
#include "pg_trickle/api/ddl/frozen_columns.hpp"
#include "pg_trickle/api/ddl/migration.hpp"
#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/catalog/format.hpp"
#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/store.hpp"

extern "C" {
#include <parser/parse_type.h>
}

namespace pg_trickle::api {
namespace {

bool switches_all_triggers(const AlterTableCmd* step) {
  return step->subtype == AT_DisableTrigAll || step->subtype == AT_EnableTrigAll;
}

bool only_internal_triggers_are_ours(Oid table) {
  return std::ranges::all_of(
      pg::forms<FormData_pg_trigger>(TriggerRelationId, TriggerRelidNameIndexId, {table}),
      [](const auto& trigger) {
        return !trigger.tgisinternal || PG(get_func_namespace(trigger.tgfoid)) == pg::store_schema();
      });
}

// Only a superuser may switch an internal trigger. For anyone else ALL keeps the meaning that it had before
// the table became a source, and capture goes on.
AlterTableStmt* sparing_capture(AlterTableStmt* statement) {
  if (std::ranges::none_of(pg::items<AlterTableCmd>(statement->cmds), switches_all_triggers) ||
      PG(superuser()))
    return statement;
  const Oid table = PG(AlterTableLookupRelation(statement, AlterTableGetLockLevel(statement->cmds)));
  if (table == InvalidOid || !only_internal_triggers_are_ours(table)) return statement;
  AlterTableStmt* changed = pg::copy(statement);
  for (AlterTableCmd* step : pg::items<AlterTableCmd>(changed->cmds)) {
    if (switches_all_triggers(step))
      step->subtype = step->subtype == AT_DisableTrigAll ? AT_DisableTrigUser : AT_EnableTrigUser;
  }
  return changed;
}

// Schema tools write USING column::type where they mean no more than the cast.
bool computes_new_values(const AlterTableCmd& step) {
  const auto* column = castNode(ColumnDef, step.def);
  const Node* value = column->raw_default;
  if (value == nullptr) return false;
  if (IsA(value, TypeCast) && PG(typenameTypeId(nullptr, castNode(TypeCast, value)->typeName) ==
                                 typenameTypeId(nullptr, column->typeName)))
    value = castNode(TypeCast, value)->arg;
  if (!IsA(value, ColumnRef)) return true;
  const auto* name = static_cast<const Node*>(llast(castNode(ColumnRef, value)->fields));
  return !IsA(name, String) || std::strcmp(strVal(name), step.name) != 0;
}

std::set<std::string> retyped_columns(const AlterTableStmt* statement, bool only_with_new_values) {
  std::set<std::string> names;
  for (const AlterTableCmd* step : pg::items<AlterTableCmd>(statement->cmds)) {
    if (step->subtype == AT_AlterColumnType && (!only_with_new_values || computes_new_values(*step)))
      names.insert(step->name);
  }
  return names;
}

// Checks ownership, and locks nothing.
Oid find_altered_table(AlterTableStmt* statement) {
  PG(AcceptInvalidationMessages());
  const Oid table = PG(AlterTableLookupRelation(statement, NoLock));
  if (table == InvalidOid || !catalog::find_definition(table)) return table;
  // Our own DDL runs restricted, and has released the readers already.
  if (InSecurityRestrictedOperation()) return InvalidOid;
  refuse_reshaping(table);
}

}  // namespace

void alter_table(AlterTableStmt* statement, const std::function<void(Node*)>& run) {
  if (pg::store_schema() == InvalidOid) return run(pg::node(statement));
  // The server says so itself, and before it locks anything.
  if (XactReadOnly || IsInParallelMode()) return run(pg::node(statement));
  statement = sparing_capture(statement);
  const std::set<std::string> columns = retyped_columns(statement, /*only_with_new_values=*/false);
  // What an extension's script creates becomes that extension's.
  const bool carries =
      !columns.empty() && !creating_extension && pg::preloaded() && catalog::store_is_usable();
  Oid table = carries ? find_altered_table(statement) : InvalidOid;
  if (table == InvalidOid) return run(pg::node(statement));
  Migration migration("change the type of a column of " + pg::relation_name(table));
  const std::set<std::string> recomputed = retyped_columns(statement, /*only_with_new_values=*/true);
  for (const Oid reader : tables_derived_from(table, recomputed)) lock_against_refreshes(reader);
  lock_with_readers(table, columns);
  table = PG(AlterTableLookupRelation(statement, AccessExclusiveLock));
  if (table == InvalidOid) return run(pg::node(statement));
  catch_up_frozen_readers(table, columns);
  for (const std::string& name : recomputed) refuse_using_under_frozen_rows(table, {name}, name);
  migration.expect_new_values(tables_derived_from(table, recomputed));
  if (std::ranges::count(pg::items<AlterTableCmd>(statement->cmds), AT_AddColumn, &AlterTableCmd::subtype) >
      0)
    migration.expect_reordering(table);
  migration.alter(table, columns, [&] { run(pg::node(statement)); });
}

}  // namespace pg_trickle::api
