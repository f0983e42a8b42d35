#include "pg_trickle/immediate/readers.hpp"

#include "pg_trickle/pg/cache.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/refresh/context.hpp"
#include "pg_trickle/state/state.hpp"

extern "C" {
#include <replication/walsender.h>
}

namespace pg_trickle::immediate {
namespace {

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

// The IMMEDIATE table that the statement reads as pg_dump would, or InvalidOid.
Oid table_dumped_by(const Node* statement) {
  Oid table = InvalidOid;
  if (IsA(statement, CopyStmt)) {
    const auto* copy = castNode(CopyStmt, statement);
    if (!copy->is_from && copy->relation != nullptr)
      table = RangeVarGetRelid(copy->relation, AccessShareLock, true);
  } else if (IsA(statement, DeclareCursorStmt)) {
    const auto* cursor = castNode(DeclareCursorStmt, statement);
    const List* tables = castNode(Query, cursor->query)->rtable;
    if (std::strcmp(cursor->portalname, "_pg_dump_cursor") == 0 && tables != NIL)
      table = linitial_node(RangeTblEntry, tables)->relid;
  }
  return table != InvalidOid && pg::entry([&] { return is_immediate(table); }) ? table : InvalidOid;
}

}  // namespace

Node* copy_by_query(const CopyStmt* original) {
  auto* copy = static_cast<CopyStmt*>(copyObjectImpl(original));
  SelectStmt* select = makeNode(SelectStmt);
  copy->relation->inh = false;
  select->fromClause = lappend(NIL, std::exchange(copy->relation, nullptr));
  const List* columns =
      copy->attlist != NIL ? std::exchange(copy->attlist, NIL) : lappend(NIL, makeNode(A_Star));
  for (int i = 0; i < list_length(columns); ++i) {
    ColumnRef* column = makeNode(ColumnRef);
    column->fields = lappend(NIL, list_nth(columns, i));
    ResTarget* target = makeNode(ResTarget);
    target->val = pg::node(column);
    target->location = column->location = -1;
    select->targetList = lappend(select->targetList, target);
  }
  copy->query = pg::node(select);
  return pg::node(copy);
}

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

Oid lock_query_view(Oid table) {
  for (;;) {
    const Oid view = definition_being_read(table).query_view;
    PG(LockRelationOid(view, AccessShareLock));
    if (view == definition_being_read(table).query_view) return view;
  }
}

bool may_see_stored_rows(Oid table) {
  const auto definition = is_immediate(table) ? catalog::find_definition(table) : std::nullopt;
  const Oid owner = pg::relation_owner(table);
  if (!definition || PG(has_privs_of_role(GetUserId(), owner))) return true;
  catalog::refuse_cycles(*definition);
  std::vector<Oid> sources = catalog::tables_read(*definition);
  // These take in the tables of functions.
  const state::State state = state::find_state(table).value_or(state::State{});
  for (const auto& need : state.needs) sources.push_back(need.first.relid);
  return std::ranges::all_of(sources, [](Oid source) {
    bool gone = false;
    return PG(pg_class_aclcheck_ext(source, GetUserId(), ACL_SELECT, &gone) == ACLCHECK_OK &&
              check_enable_rls(source, InvalidOid, true) != RLS_ENABLED) &&
           may_see_stored_rows(source);
  });
}

bool reads_stored_rows(Oid table) {
  const auto* stored = refresh::InContext::find(&refresh::Context::stored);
  return am_walsender ||
         (stored != nullptr &&
          (stored->tables.contains(table) || refresh::is_in_hand(table) ||
           (stored->tables_with_keys && has_foreign_key(table) && may_see_stored_rows(table))));
}

[[gnu::hot]] void around_utility(Node* statement, void (*run)(Node*, void*), void* argument) {
  if (IsA(statement, LockStmt)) {
    return pg::entry([&] {
      lock_tables(castNode(LockStmt, statement), [&](LockStmt* part) { PG(run(pg::node(part), argument)); });
    });
  }
  const Oid dumped = table_dumped_by(statement);
  const bool checks_keys =
      IsA(statement, AlterTableStmt) && validates_foreign_key(*castNode(AlterTableStmt, statement));
  if (dumped == InvalidOid && !checks_keys) return run(statement, argument);
  if (dumped != InvalidOid && !pg::entry([&] { return may_see_stored_rows(dumped); }))
    return run(IsA(statement, CopyStmt) ? copy_by_query(castNode(CopyStmt, statement)) : statement, argument);
  pg::entry([&] {
    // The tables that a policy consults stay current.
    const refresh::InContext stored({.stored = {{.tables = {dumped}, .tables_with_keys = checks_keys}}});
    PG(run(statement, argument));
  });
}

}  // namespace pg_trickle::immediate
