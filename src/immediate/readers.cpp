#include "pg_trickle/immediate/readers.hpp"

#include "pg_trickle/pg/cache.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/refresh/refresh.hpp"

extern "C" {
#include <replication/walsender.h>
}

namespace pg_trickle::immediate {
namespace {

// What the running utility statement reads as it is stored. The tables that a policy consults stay current.
struct Exemption {
  Oid table = InvalidOid;
  bool tables_with_keys = false;
} exemption;

// The server checks a foreign key with a join, which must see the rows that the key's triggers will.
bool validates_foreign_key(const AlterTableStmt& statement) {
  for (int i = 0; i < list_length(statement.cmds); ++i) {
    const auto* command = list_nth_node(AlterTableCmd, statement.cmds, i);
    if (command->subtype == AT_ValidateConstraint ||
        (command->subtype == AT_AddConstraint && IsA(command->def, Constraint) &&
         castNode(Constraint, command->def)->contype == CONSTR_FOREIGN))
      return true;
  }
  return false;
}

// To it or from it.
bool has_foreign_key(Oid oid) {
  const pg::OpenRelation table(oid, NoLock);
  return table->trigdesc != nullptr &&
         std::ranges::any_of(
             std::span(table->trigdesc->triggers, table->trigdesc->numtriggers),
             [](const Trigger& trigger) { return RI_FKey_trigger_type(trigger.tgfoid) != RI_TRIGGER_NONE; });
}

Exemption exemption_of(const Node* statement) {
  // Under row security the server makes a query of COPY table.
  if (IsA(statement, CopyStmt)) {
    const auto* copy = castNode(CopyStmt, statement);
    if (!copy->is_from && copy->relation != nullptr) return {RangeVarGetRelid(copy->relation, NoLock, true)};
  } else if (IsA(statement, DeclareCursorStmt)) {
    const auto* cursor = castNode(DeclareCursorStmt, statement);
    const List* tables = castNode(Query, cursor->query)->rtable;
    if (std::strcmp(cursor->portalname, "_pg_dump_cursor") == 0 && tables != NIL)
      return {linitial_node(RangeTblEntry, tables)->relid};
  } else if (IsA(statement, AlterTableStmt)) {
    return {.tables_with_keys = validates_foreign_key(*castNode(AlterTableStmt, statement))};
  }
  return {};
}

}  // namespace

[[gnu::hot]] bool is_immediate(Oid table) {
  static pg::Cache<Oid, bool> cache;
  return table >= FirstNormalObjectId && cache.get(table, [&](pg::Watch& watch) {
    watch.relation(table);
    const auto definition = pg::store_schema() != InvalidOid ? catalog::find_definition(table) : std::nullopt;
    return definition && definition->mode == catalog::Mode::Immediate;
  });
}

catalog::Definition definition_being_read(Oid table) {
  if (auto definition = catalog::find_definition(table)) return *definition;
  throw pg::Error(ERRCODE_UNDEFINED_OBJECT, "a stream table lost its query while it was being read");
}

bool reads_stored_rows(Oid table) {
  return (exemption.tables_with_keys && has_foreign_key(table)) || exemption.table == table || am_walsender ||
         refresh::is_running();
}

StoredRowsOf::StoredRowsOf(Oid table) : outer_(std::exchange(exemption.table, table)) {}

StoredRowsOf::~StoredRowsOf() { exemption.table = outer_; }

[[gnu::hot]] void around_utility(const Node* statement, void (*run)(void*), void* argument) {
  const Exemption own = exemption_of(statement);
  if (own.table == InvalidOid && !own.tables_with_keys) return run(argument);
  const Exemption outer = std::exchange(exemption, own);
  PG_TRY();
  run(argument);
  PG_FINALLY();
  exemption = outer;
  PG_END_TRY();
}

}  // namespace pg_trickle::immediate
