#include "replacement.hpp"

#include "description.hpp"
#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/pg/functions.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/refresh/reconcile.hpp"

namespace pg_trickle::citus {
namespace {

using catalog::Definition;
using fmt::format;

// The running statements in which Citus may replace a table. DDL within one is a step of that.
int replacing_statements = 0;
// When the transaction began that has changed which tables are co-located.
TimestampTz regrouping_since = 0;

struct Replacing : pg::Scope {
  Replacing() { ++replacing_statements; }
  ~Replacing() { --replacing_statements; }
};

// A function is announced as its statement starts, in memory that lasts as long as that runs.
void count_running_statement() {
  auto* end = static_cast<MemoryContextCallback*>(PG(palloc0(sizeof(MemoryContextCallback))));
  end->func = [](void*) { --replacing_statements; };
  PG(MemoryContextRegisterResetCallback(CurrentMemoryContext, end));
  ++replacing_statements;
}

// The stream tables whose views Citus has dropped.
std::set<Oid>& waiting_tables() {
  static auto* tables = new std::set<Oid>;
  return *tables;
}

// As it distributes a table, Citus copies to every node the views that need nothing but distributed tables.
// Nothing would ever drop those copies, so each query is made to need its stream table.
void keep_queries_here() {
  std::vector<std::pair<Oid, Oid>> views;
  for (const Definition& definition : catalog::all_definitions()) {
    PG(LockRelationOid(definition.query_view, AccessShareLock));
    if (catalog::stream_table_of(definition.query_view) == definition.table)
      views.emplace_back(definition.query_view, definition.table);
  }
  for (const Oid table : described_tables()) {
    if (awaits_distribution(table))
      views.insert(views.end(), {{view_of(table), table}, {whole_view_of(table), table}});
  }
  for (const auto& pair : views) {
    const ObjectAddress view{RelationRelationId, pair.first, 0};
    const ObjectAddress table{RelationRelationId, pair.second, 0};
    const auto is_needed = [&](const FormData_pg_depend& need) {
      return need.refobjid == table.objectId && need.deptype == DEPENDENCY_NORMAL;
    };
    if (view.objectId != InvalidOid &&
        std::ranges::none_of(pg::needs_of(RelationRelationId, view.objectId), is_needed))
      PG(recordDependencyOn(&view, &table, DEPENDENCY_NORMAL));
  }
  PG(CommandCounterIncrement());
}

void check_replaced(const RangeVar* name) {
  const Oid table = PG(RangeVarGetRelid(name, NoLock, true));
  if (table == InvalidOid || is_shard(table)) return;
  const std::string change = "change how Citus stores " + pg::relation_name(table);
  if (find_distributed(table)) refuse_for_reader(change, table, "is distributed as its sources are");
  if (refresh::has_guard(table)) {
    throw pg::Error(
        ERRCODE_FEATURE_NOT_SUPPORTED, "cannot have Citus manage stream table " + pg::relation_name(table),
        "Citus does that when asked to, and for a foreign key that ties a table to a reference table.",
        "Do without such a key, or give the stream table a query that can be distributed.");
  }
  for (const Definition& reader : distributed_tables()) {
    if (!awaits_distribution(reader.table) && std::ranges::count(catalog::tables_read(reader), table) > 0)
      refuse_for_reader(change, reader.table, "is distributed, and reads it");
  }
}

void check_step(Node* statement) {
  if (IsA(statement, RenameStmt) && castNode(RenameStmt, statement)->renameType == OBJECT_TABLE)
    check_replaced(castNode(RenameStmt, statement)->relation);
  if (!IsA(statement, DropStmt)) return;
  const DropStmt* drop = castNode(DropStmt, statement);
  if (drop->behavior != DROP_CASCADE || (drop->removeType != OBJECT_TABLE && drop->removeType != OBJECT_VIEW))
    return;
  for (List* name : pg::items<List>(drop->objects)) check_replaced(PG(makeRangeVarFromNameList(name)));
}

void restore_view(const std::function<void()>& run) {
  const pg::LocalSettings settings;
  settings.set("citus.enable_ddl_propagation", "off");
  run();
  PG(CommandCounterIncrement());
  keep_queries_here();
}

void check_colocation() {
  if (regrouping_since == 0 || std::exchange(regrouping_since, 0) != GetCurrentTransactionStartTimestamp())
    return;
  for (const Definition& reader : distributed_tables()) {
    const int group = distribution_of(reader.table).value_or(Distribution{}).colocation;
    for (const Oid source : catalog::tables_read(reader)) {
      const auto distribution = distribution_of(source);
      if (!distribution || distribution->kind != Distribution::Hash || distribution->colocation == group)
        continue;
      refuse_for_reader(format("part {} from {}", pg::relation_name(reader.table), pg::relation_name(source)),
                        reader.table, "needs its shards beside those of its sources");
    }
  }
}

}  // namespace

void allowing_replacement(Node* statement, const std::function<void()>& run) {
  const bool is_step = replacing_statements > 0;
  const Replacing scope;
  if (is_step) check_step(statement);
  const char* schema = IsA(statement, ViewStmt) ? castNode(ViewStmt, statement)->view->schemaname : nullptr;
  if (is_step && schema != nullptr && std::strcmp(schema, pg::kStoreSchema) == 0) return restore_view(run);
  run();
}

bool will_restore_definition(Oid table) {
  // The statement that has dropped its views is one of those.
  if (replacing_statements < 2 || description_of(table)) return false;
  waiting_tables().insert(table);
  return true;
}

void before_call(Oid function) {
  if (function < FirstNormalObjectId || PG(get_func_namespace(function)) != PG_CATALOG_NAMESPACE ||
      XactReadOnly || IsInParallelMode() || pg::store_schema() == InvalidOid)
    return;
  const std::string name = PG(get_func_name(function));
  if (name == "update_distributed_table_colocation") regrouping_since = GetCurrentTransactionStartTimestamp();
  if (!pg::is_among(name, {"alter_distributed_table", "alter_table_set_access_method",
                           "citus_add_local_table_to_metadata", "citus_schema_distribute",
                           "citus_schema_undistribute", "create_distributed_table", "create_reference_table",
                           "remove_local_tables_from_metadata", "undistribute_table"}))
    return;
  count_running_statement();
  keep_queries_here();
}

void before_commit() {
  check_colocation();
  for (const Oid table : std::exchange(waiting_tables(), {})) {
    if (!refresh::has_guard(table) || catalog::find_definition(table)) continue;
    refuse_for_reader("drop what " + pg::relation_name(table) + " reads in this way", table,
                      "would be left without its query");
  }
}

}  // namespace pg_trickle::citus
