#include "ddl.hpp"

#include "cluster.hpp"
#include "moves.hpp"
#include "pg_trickle/api/ddl/columns.hpp"
#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/api/lifecycle/define.hpp"
#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/pg/functions.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/store.hpp"
#include "replacement.hpp"
#include "shards.hpp"
#include "verdict.hpp"

namespace pg_trickle::citus {
namespace {

using catalog::Definition;
using fmt::format;

void receive_description(CreateTrigStmt* original, const std::function<void(Node*)>& run) {
  CreateTrigStmt* statement = pg::copy(original);
  const Message message = take_message(*statement);
  const Oid table = PG(RangeVarGetRelid(statement->relation, AccessShareLock, false));
  // The query runs as the table's owner, so the TRIGGER privilege is not enough.
  api::require_owner(table);
  // Only by running it does the coordinator pass it on.
  if (view_of(table) != InvalidOid || !is_stored(table, *statement)) run(pg::node(statement));
  PG(CommandCounterIncrement());
  const auto description = description_of(table);
  if (description && description->shard && !IsBinaryUpgrade) return obey(*description, message);
  reclaim_parts(table);
  if (!IsBinaryUpgrade && awaits_distribution(table)) {
    pg::warn(format("stream table {} is no longer distributed, and will not be refreshed",
                    pg::relation_name(table)),
             "A dump does not say how Citus stores tables.", kDistributeAgain);
  }
}

void check_alteration(const AlterTableStmt& statement) {
  const Oid table = PG(RangeVarGetRelid(statement.relation, NoLock, true));
  if (table == InvalidOid || !api::owns(table)) return;
  for (const AlterTableCmd* step : pg::items<AlterTableCmd>(statement.cmds)) {
    const bool retypes = step->subtype == AT_AlterColumnType;
    if ((retypes || step->subtype == AT_AddColumn || step->subtype == AT_DropColumn) &&
        find_distributed(table))
      refuse_for_reader("change the columns of " + pg::relation_name(table), table, "has those of its query");
    for (const Definition& reader : retypes ? distributed_tables() : std::vector<Definition>{}) {
      if (!catalog::columns_read(reader).contains({table, PG(get_attnum(table, step->name))})) continue;
      refuse_for_reader(
          format("change the type of column {} of {}", pg::quote_name(step->name), pg::relation_name(table)),
          reader.table, "is distributed, and reads it");
    }
  }
}

void copy_column_names(Oid table, Oid view) {
  const std::vector<api::OutputColumn> columns = api::columns_of(table);
  const std::vector<api::OutputColumn> outputs = api::columns_of(view);
  for (size_t i = 0; i < std::min(columns.size(), outputs.size()); ++i) {
    if (columns[i].name == outputs[i].name) continue;
    pg::execute_as_store_owner(
        format("ALTER VIEW {} RENAME {} TO {}", pg::relation_name(view), outputs[i].name, columns[i].name));
  }
}

// The shards' own queries follow a rename. The text is for the shards that are yet to come.
void follow_names() {
  for (const Definition& definition : distributed_tables()) {
    copy_column_names(definition.table, definition.query_view);
    const Oid reader = catalog::stream_table_of(definition.table);
    if (reader != InvalidOid) copy_column_names(reader, whole_view_of(definition.table));
    Description description = *description_of(definition.table);
    const std::string text = printed_for_nodes(api::stored_query(definition.query_view));
    if (std::exchange(description.query, text) == text) continue;
    if (!api::owns(definition.table)) {
      throw pg::Error(
          ERRCODE_INSUFFICIENT_PRIVILEGE,
          format("cannot rename what distributed stream table {} uses", users_table(definition.table)),
          "The nodes must be told of its new query by one of its owners.",
          "Run the statement as a role that owns both objects.");
    }
    send(description, Order::Keep);
  }
}

// Citus renames a shard within the user's statement, or on a connection that cannot wait for its locks.
bool renames_more_than_a_shard(Node* statement) {
  const RangeVar* name = IsA(statement, RenameStmt) ? castNode(RenameStmt, statement)->relation
                         : IsA(statement, AlterObjectSchemaStmt)
                             ? castNode(AlterObjectSchemaStmt, statement)->relation
                             : nullptr;
  if (name != nullptr) return !is_shard(PG(RangeVarGetRelid(name, NoLock, true)));
  return IsA(statement, RenameStmt) || IsA(statement, AlterObjectSchemaStmt) || IsA(statement, AlterEnumStmt);
}

// Citus prints the query inside a view, and then misses a column that has another name there.
void follow_column_name(const Node* statement) {
  if (!IsA(statement, RenameStmt) || castNode(RenameStmt, statement)->renameType != OBJECT_COLUMN) return;
  const auto definition =
      catalog::find_definition(PG(RangeVarGetRelid(castNode(RenameStmt, statement)->relation, NoLock, true)));
  if (!definition) return;
  const pg::RunAs store_owner(pg::store_owner());
  Query* renamed = api::stored_query(definition->query_view);
  PG(StoreViewQuery(definition->query_view, renamed, true));
  PG(CommandCounterIncrement());
}

// Stream tables outlive the extension, as plain tables.
void before_drop(const DropStmt& statement) {
  check_drop(statement);
  if (statement.removeType != OBJECT_EXTENSION) return;
  for (Node* name : pg::items(statement.objects)) {
    if (std::strcmp(strVal(name), "pg_trickle") != 0) continue;
    for (const Definition& definition : distributed_tables()) release_parts(definition.table);
  }
}

// InvalidOid unless the statement gives a table another owner.
Oid table_handed_over(Node* statement) {
  if (!IsA(statement, AlterTableStmt)) return InvalidOid;
  const AlterTableStmt* alteration = castNode(AlterTableStmt, statement);
  return std::ranges::count(pg::items<AlterTableCmd>(alteration->cmds), AT_ChangeOwner,
                            &AlterTableCmd::subtype) > 0
             ? PG(RangeVarGetRelid(alteration->relation, NoLock, true))
             : InvalidOid;
}

}  // namespace

bool is_of_interest(const Node* statement) {
  if (IsA(statement, CopyStmt))
    return !castNode(CopyStmt, statement)->is_from && castNode(CopyStmt, statement)->relation != nullptr;
  return IsA(statement, CreateTrigStmt) || IsA(statement, AlterTableStmt) || IsA(statement, DropStmt) ||
         IsA(statement, RenameStmt) || IsA(statement, AlterObjectSchemaStmt) ||
         IsA(statement, AlterEnumStmt) || IsA(statement, CreatePublicationStmt) ||
         IsA(statement, CreateStmt) || IsA(statement, DropOwnedStmt) || IsA(statement, ViewStmt);
}

void around_ddl(Node* statement, const std::function<void(Node*)>& run) {
  if (pg::store_schema() == InvalidOid) return run(statement);
  if (IsA(statement, CreateTrigStmt) && is_description(*castNode(CreateTrigStmt, statement)))
    return receive_description(castNode(CreateTrigStmt, statement), run);
  if (IsBinaryUpgrade || !is_installed()) return run(statement);
  if (IsA(statement, CopyStmt)) return run(with_current_rows(castNode(CopyStmt, statement)));
  if (IsA(statement, CreatePublicationStmt))
    return run(without_stream_tables(castNode(CreatePublicationStmt, statement)));
  if (IsA(statement, AlterTableStmt)) check_alteration(*castNode(AlterTableStmt, statement));
  if (IsA(statement, DropStmt)) before_drop(*castNode(DropStmt, statement));
  // Our own DDL runs restricted.
  if (InSecurityRestrictedOperation()) return run(statement);
  const bool renames = renames_more_than_a_shard(statement);
  const Oid handed_over = table_handed_over(statement);
  allowing_replacement(statement, [&] { run(statement); });
  PG(CommandCounterIncrement());
  if (renames) follow_column_name(statement);
  if (renames) follow_names();
  if (handed_over != InvalidOid) settle_partials(handed_over);
}

}  // namespace pg_trickle::citus
