// The old table keeps its OID, and so all that is granted on it, attached to it or depends on it. Only files
// change hands. They fit because both tables go through the same steps: the successor begins with the old
// table's columns, even the dropped ones, and its indexes and constraints, and reshape() is run on each. The
// old table is empty by then, so that takes no time.
//
// The successor has a schema to itself, so that it and its indexes can have the names that the user knows.
#include "pg_trickle/api/lifecycle/successor.hpp"

#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/catalog/definition_writer.hpp"
#include "pg_trickle/catalog/history.hpp"
#include "pg_trickle/maintenance/at_commit.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/storage.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/refresh/reconcile.hpp"

namespace pg_trickle::api {
namespace {

using catalog::Definition;
using fmt::format;

std::string unused_schema_name(Oid table) {
  std::string name = format("pgtrickle_next_{}", table);
  while (PG(get_namespace_oid(name.c_str(), true)) != InvalidOid) name += "_";
  return name;
}

std::string same_columns_sql(Oid table, const std::string& name) {
  const pg::OpenRelation old(table, NoLock);
  const std::vector<OutputColumn> live = columns_of(table);
  auto next = live.begin();
  std::vector<std::string> columns;
  std::string drops;
  for (int i = 0; i < old->rd_att->natts; ++i) {
    const auto* column = TupleDescAttr(old->rd_att, i);
    const std::string column_name = pg::quote_name(NameStr(column->attname));
    columns.push_back(column_name + " " + (column->attisdropped ? "int" : (next++)->type));
    if (column->attisdropped) drops += format("; ALTER TABLE {} DROP COLUMN {}", name, column_name);
  }
  return format("CREATE TABLE {} ({}){}{}", name, fmt::join(columns, ", "),
                pg::tablespace_clause(old->rd_rel->reltablespace), drops);
}

void replace_name(char*& text, const std::string& from, const std::string& to) {
  if (text == nullptr) return;
  std::string changed = text;
  for (size_t at = changed.find(from); at != std::string::npos; at = changed.find(from, at + to.size()))
    changed.replace(at, from.size(), to);
  text = PG(MemoryContextStrdup(GetMemoryChunkContext(text), changed.c_str()));
}

// A row index is named after its table's query, and ends in what it is on.
std::map<std::string, Oid> indexes_by_name(Oid table) {
  std::map<std::string, Oid> found;
  for (const Oid index : pg::indexes_of(table)) {
    const std::string name = PG(get_rel_name(index));
    found[refresh::is_row_index(index) ? "row" + name.substr(name.rfind('_')) : "user " + name] = index;
  }
  return found;
}

void take_files(Oid table, Oid successor) {
  const std::map<std::string, Oid> built = indexes_by_name(successor);
  std::map<Oid, Oid> pairs;
  std::vector<Oid> unbuilt;
  for (const auto& [name, index] : indexes_by_name(table))
    built.contains(name) ? void(pairs[index] = built.at(name)) : unbuilt.push_back(index);
  pg::take_storage(table, successor, pairs);
  // A user's event trigger may have made one for the new columns.
  for (const Oid index : unbuilt) pg::execute_as_store_owner("REINDEX INDEX " + pg::relation_name(index));
}

std::vector<Oid> with_toast_tables(std::vector<Oid> tables) {
  for (const Oid table : std::vector(tables)) {
    if (const Oid toast = pg::CatalogRow<FormData_pg_class>(RELOID, table)->reltoastrelid)
      tables.push_back(toast);
  }
  return tables;
}

}  // namespace

std::optional<Successor> Successor::of(const Definition& old, const std::vector<OutputColumn>& columns,
                                       bool keep_rows) {
  Assert(pg::holds_lock(old.table, ShareRowExclusiveLock));
  Successor successor(old, keep_rows);
  // Indexes are paired by their names, which must therefore stand.
  for (const Oid index : pg::indexes_of(old.table)) PG(LockRelationOid(index, ShareUpdateExclusiveLock));
  if (!pg::succeeds([&] { successor.create(); })) return std::nullopt;
  successor.naming_old_table([&] { reshape(successor.table_, columns, keep_rows, pg::execute_internal); });
  pg::mark_as_successor(successor.table_, old.table);
  pg::lock(pg::Lock::Refresh, successor.table_);
  state::copy_bookkeeping(old.table, successor.table_);
  return successor;
}

void Successor::create() {
  const Oid owner = pg::relation_owner(old_.table);
  const char* own_name = PG(get_rel_name(old_.table));
  schema_ = unused_schema_name(old_.table);
  const std::string name = schema_ + "." + pg::quote_name(own_name);
  pg::execute_as_store_owner(
      format("CREATE SCHEMA {0}; GRANT ALL ON SCHEMA {0} TO {1}; {2}; ALTER TABLE {3} OWNER TO {1}", schema_,
             pg::role_name(owner), same_columns_sql(old_.table, name), name));
  table_ = PG(get_relname_relid(own_name, get_namespace_oid(schema_.c_str(), false)));
  if (keep_rows_) pg::copy_rows(old_.table, table_);
  for (const Attachment& attachment : attachments(old_.table)) attachment.copy_to(table_);
}

void Successor::naming_old_table(const std::function<void()>& step) const {
  const std::string own_name = pg::relation_name(table_);
  const std::string old_name = pg::relation_name(old_.table);
  try {
    step();
  } catch (const pg::Error& error) {
    ErrorData& data = *error.data();
    for (char** text : {&data.message, &data.detail, &data.hint, &data.context})
      replace_name(*text, own_name, old_name);
    throw;
  }
}

void Successor::fill(const std::function<void()>& step) const {
  naming_old_table([&] {
    step();
    pg::show_rows_to_all_snapshots(table_);
    // The statistics go with the rows, and the application's next statement is planned by them.
    pg::execute_for_user(pg::relation_owner(table_), "ANALYZE " + pg::relation_name(table_));
  });
}

std::vector<Oid> Successor::outgoing() const {
  std::vector<Oid> relations = catalog::store_objects(old_.table);
  relations.insert(relations.begin(), old_.table);
  return with_toast_tables(relations);
}

Definition Successor::take_over() const {
  const Oid table = old_.table;
  drop_invalid_indexes(table);
  pg::discard_rows(table);
  refresh::drop_row_index(table);
  reshape(table, columns_of(table_), keep_rows_, pg::execute_for_user);
  Definition definition = catalog::take_store_objects(old_, stream_table(table_));
  state::copy_bookkeeping(table_, table);
  catalog::copy_history(table_, table);
  maintenance::redirect_captures_at_commit(table_, table);
  state::forget(table_);

  const auto compiled = refresh::compile(definition);
  state::State state = state::find_state(table).value_or(state::State{table});
  refresh::reconcile(*compiled, state);
  state.storage = compiled->storage.version;
  state::save(state);
  take_files(table, table_);
  pg::execute_as_store_owner("DROP SCHEMA " + schema_);
  return definition;
}

}  // namespace pg_trickle::api
