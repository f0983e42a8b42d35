#include "pg_trickle/catalog/definition_writer.hpp"

#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/pg/internals.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::catalog {
namespace {

// Leaves room for what the names of stages and indexes add.
constexpr int kMaxBaseName = 34;

ObjectAddress relation_address(Oid relid) { return {RelationRelationId, relid, 0}; }

void drop_view(Oid view) {
  const ObjectAddress address = relation_address(view);
  PG(LockRelationOid(view, AccessExclusiveLock));
  PG(performDeletion(&address, DROP_RESTRICT, PERFORM_DELETION_INTERNAL));
}

void replace_in_name(Oid relid, const std::string& from, const std::string& to) {
  std::string name = PG(get_rel_name(relid));
  const size_t start = name.find(from);
  if (start == std::string::npos) return;
  name.replace(start, from.size(), to);
  PG(RenameRelationInternal(relid, name.c_str(), true, get_rel_relkind(relid) == RELKIND_INDEX));
  PG(CommandCounterIncrement());
}

// Errors about a source's dependants name this view, so it is named after the table.
std::string choose_name(Oid table) {
  const std::string schema = PG(get_namespace_name(get_rel_namespace(table)));
  const std::string base =
      pg::clipped((schema == "public" ? "" : schema + "_") + PG(get_rel_name(table)), kMaxBaseName);
  const Oid store = pg::store_schema();
  return PG(ChooseRelationName(base.c_str(), nullptr, "query", store, false));
}

// CREATE VIEW would resolve the query's names again, as the store's owner. The view runs with its reader's
// privileges, but is still granted to nobody: reading it needs no right to the schemas that it names.
Oid define_view(const std::string& name, Query* query, Oid owner) {
  return pg::call([&] {
    CreateStmt* statement = makeNode(CreateStmt);
    statement->relation = makeRangeVar(pstrdup(pg::kStoreSchema), pstrdup(name.c_str()), -1);
    statement->options = lappend(NIL, makeDefElem(pstrdup("security_invoker"), nullptr, -1));
    for (int i = 0; i < list_length(query->targetList); ++i) {
      const TargetEntry* entry = list_nth_node(TargetEntry, query->targetList, i);
      Node* value = pg::node(entry->expr);
      if (entry->resjunk) continue;
      statement->tableElts =
          lappend(statement->tableElts,
                  makeColumnDef(entry->resname, exprType(value), exprTypmod(value), exprCollation(value)));
    }
    const Oid view = DefineRelation(statement, RELKIND_VIEW, owner, nullptr, nullptr).objectId;
    CommandCounterIncrement();
    StoreViewQuery(view, query, false);
    CommandCounterIncrement();
    return view;
  });
}

bool has_columns_of(Oid view, const Query* query) {
  const pg::OpenRelation stored(view, AccessExclusiveLock);
  int position = 0;
  for (const TargetEntry* entry : pg::items<TargetEntry>(query->targetList)) {
    if (entry->resjunk) continue;
    if (position == stored->rd_att->natts ||
        namestrcmp(&TupleDescAttr(stored->rd_att, position++)->attname, entry->resname) != 0)
      return false;
  }
  return position == stored->rd_att->natts;
}

std::string text_array(const std::vector<std::pair<std::string, std::string>>& pairs) {
  std::vector<std::string> quoted;
  for (const auto& [name, value] : pairs)
    quoted.insert(quoted.end(), {pg::quote_text(name), pg::quote_text(value)});
  return pg::select_latest(fmt::format("SELECT ARRAY[{}]::text[]", fmt::join(quoted, ", ")))[0][0];
}

}  // namespace

void store_query(Definition& definition, Query* query) {
  const pg::RunAs store_owner(pg::store_owner());
  const bool replacing = definition.query_view != InvalidOid;
  // A pg_dump that waits for the view would fail if it were dropped.
  if (replacing && has_columns_of(definition.query_view, query)) {
    pg::replace_view_query(definition.query_view, query);
    return store_properties(definition);
  }
  const std::string name = replacing ? store_name(definition) : choose_name(definition.table);
  if (replacing) {
    drop_view(definition.properties_view);
    drop_view(definition.query_view);
  }
  definition.query_view = define_view(name, pg::copy(query), pg::store_owner());
  pg::revoke_all(definition.query_view);
  tie_to_table(definition.query_view, definition.table);
  store_properties(definition);
}

std::vector<Oid> store_objects(Oid table) {
  std::vector<Oid> found;
  for (const auto& use : pg::dependants_of(RelationRelationId, table)) {
    if (use.classid == RelationRelationId && PG(get_rel_namespace(use.objid)) == pg::store_schema())
      found.push_back(use.objid);
  }
  return found;
}

Definition take_store_objects(const Definition& old, Definition successor) {
  const pg::RunAs store_owner(pg::store_owner());
  const std::string name = store_name(old);
  const std::string passing_name = store_name(successor);
  for (const Oid view : {old.properties_view, old.query_view, successor.properties_view}) drop_view(view);
  for (const Oid table : store_objects(old.table))
    pg::execute_as_store_owner("DROP TABLE " + pg::relation_name(table) + " CASCADE");
  for (const Oid relid : store_objects(successor.table)) {
    PG(changeDependencyFor(RelationRelationId, relid, RelationRelationId, successor.table, old.table));
    replace_in_name(relid, passing_name, name);
    for (const Oid index : pg::indexes_of(relid)) replace_in_name(index, passing_name, name);
  }
  successor.table = old.table;
  store_properties(successor);
  return successor;
}

Oid create_query_view(Oid table, Query* query) {
  const pg::RunAs store_owner(pg::store_owner());
  const Oid view = define_view(choose_name(table), pg::copy(query), pg::store_owner());
  pg::revoke_all(view);
  return view;
}

Definition draft_definition(Query* query) {
  const Oid caller = GetUserId();
  const pg::RunAs store_owner(pg::store_owner());
  const Oid view = define_view(fmt::format("draft_{}", MyProcPid), pg::copy(query), caller);
  return {.table = view, .query_view = view};
}

void store_properties(Definition& definition) {
  const pg::RunAs store_owner(pg::store_owner());
  const std::string name = store_name(definition) + "_of";
  pg::execute_as_store_owner(fmt::format(
      "CREATE OR REPLACE VIEW {}.{} AS SELECT '{}'::regclass AS stream_table, '{}'::regclass AS query, "
      "{}::text AS schedule, '{}'::text AS refresh_mode, {} AS progressive, {} AS suspended, "
      "{}::text[] AS pinned_settings, {}::text[] AS source_names, {}::text AS frozen_where, '{}'::bigint AS "
      "frozen_at, {}::text AS typed_query, '{}'::bigint AS doubted_from, '{}'::bigint AS doubted_to, "
      "'{}'::text AS key, {}::text AS erasure_key, "
      "{} AS has_consent, {}::text[] AS consent, {} AS rewrite",
      pg::kStoreSchema, pg::quote_name(name), definition.table, definition.query_view,
      pg::quote_text(definition.schedule), mode_name(definition.mode), definition.progressive,
      definition.suspended, pg::quote_text(text_array(definition.pinned_settings)),
      pg::quote_text(text_array(definition.source_names)), pg::quote_text(definition.frozen_where),
      definition.frozen_at, pg::quote_text(definition.typed_query), definition.doubted_from,
      definition.doubted_to, fmt::join(definition.key, " "), pg::quote_text(definition.erasure_key),
      definition.consent.has_value(),
      pg::quote_text(definition.consent ? text_array(*definition.consent) : "{}"), definition.rewrite));
  definition.properties_view = pg::store_relation(name);
  tie_to_table(definition.properties_view, definition.table);
  if (definition.rewrite) replan_readers_of_sources(definition);
  announce_definition(definition.table);
}

void tie_to_table(Oid store_relation, Oid table) {
  if (stream_table_of(store_relation) == table) return;
  // It may have just been dropped, and a dependency without its object would make the table undroppable.
  PG(LockRelationOid(store_relation, AccessShareLock));
  if (pg::relation_owner(store_relation) == InvalidOid) return;
  const ObjectAddress dependant = relation_address(store_relation);
  const ObjectAddress referenced = relation_address(table);
  PG(recordDependencyOn(&dependant, &referenced, DEPENDENCY_AUTO));
  if (PG(get_rel_relkind(store_relation)) == RELKIND_VIEW) PG(CacheInvalidateRelcacheByRelid(table));
  PG(CommandCounterIncrement());
}

}  // namespace pg_trickle::catalog
