#include "pg_trickle/api/ddl/frozen_columns.hpp"

#include "pg_trickle/api/ddl/migration.hpp"
#include "pg_trickle/api/lifecycle/define.hpp"
#include "pg_trickle/catalog/watermark.hpp"
#include "pg_trickle/delta/rewrite.hpp"
#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"

namespace pg_trickle::api {
namespace {

using catalog::Definition;
using fmt::format;

// A value survives if it comes back from its new type. Not every pair of types has a way back, nor every type
// an equality.
int64 count_altered(Oid table, const std::string& frozen_rows, const OutputColumn& column,
                    const std::string& type) {
  const auto bare = [](const std::string& name) { return name.substr(0, name.find(" COLLATE ")); };
  const std::string converted = format("{}::{}", column.name, bare(type));
  const std::string back = format("{}::{}", converted, bare(column.type));
  int64 count = 0;
  for (const std::string& differs :
       {format("{} <> {}", back, column.name), format("{}::text <> {}::text", back, column.name),
        format("{}::text <> {}::text", converted, column.name)}) {
    if (pg::succeeds(
            [&] { count = frozen::count_where(table, format("({}) AND {}", frozen_rows, differs)); }))
      break;
  }
  return count;
}

// The server records no use of a column for a query that takes the whole row.
std::set<Oid> readers_of_values(Oid table, const std::set<std::string>& columns) {
  std::set<Oid> readers = column_readers(table, columns);
  const std::vector<Oid> members = pg::inheritors(table, NoLock);
  const auto is_whole_row = [](Node* node, int) {
    return IsA(node, Var) && castNode(Var, node)->varattno == 0;
  };
  for (const Definition& definition :
       columns.empty() ? std::vector<Definition>{} : catalog::all_definitions()) {
    const std::vector<Oid> read = catalog::tables_read(definition);
    if (std::ranges::find_first_of(read, members) != read.end() &&
        pg::contains(pg::node(stored_query(definition.query_view)), is_whole_row))
      readers.insert(definition.table);
  }
  return readers;
}

// The columns of the table that can differ once those of a source do. Any source's of that name counts.
std::set<std::string> outputs_affected(const Definition& definition, const std::set<std::string>& changed) {
  const auto compiled = refresh::compile(definition);
  const delta::Query& query = compiled->plan().query;
  std::set<std::string> quoted;
  for (const std::string& name : changed) quoted.insert(pg::quote_name(name));
  const auto reads_changed = [&](const delta::Node* node) {
    if (node->is<delta::Shared>()) return true;
    return node->is<delta::Scan>() && std::ranges::any_of(node->columns, [&](delta::ColumnId column) {
             return quoted.contains(query.columns[column].source_name);
           });
  };
  const bool is_opaque = std::ranges::any_of(compiled->plan().stages, &delta::Stage::is_recomputed);
  const std::vector<OutputColumn> outputs = columns_of(definition.table);
  std::set<std::string> affected;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const delta::Rel needed = delta::prune(query.root, {query.outputs.at(i)});
    if (is_opaque || std::ranges::any_of(delta::nodes(needed), reads_changed))
      affected.insert(outputs[i].plain_name);
  }
  return affected;
}

}  // namespace

void catch_up_frozen_readers(Oid table, const std::set<std::string>& columns) {
  PG(check_stack_depth());
  for (const Oid reader : column_readers(table, columns)) {
    const auto definition = catalog::find_definition(reader);
    if (!definition) continue;
    // A rebuild would keep the source locked for long.
    if (const auto state = state::find_state(reader); state && !state->gap)
      immediate::hiding_errors(reader, [&] { frozen::catch_up(*definition); });
    std::set<std::string> outputs;
    for (const OutputColumn& column : columns_of(reader)) outputs.insert(column.plain_name);
    catch_up_frozen_readers(reader, outputs);
  }
}

void refuse_losing_frozen_values(const Definition& definition, const std::vector<OutputColumn>& wanted) {
  const std::vector<OutputColumn> present = columns_of(definition.table);
  if (definition.frozen_where.empty() || present == wanted) return;
  const refresh::AsOwner owner(definition);
  // A table that awaits its definition has no watermark, and keeps whatever meets the condition.
  const auto watermark = catalog::find_watermark(definition);
  if (!watermark && definition.query_view != InvalidOid) return;
  const TimestampTz time = watermark.value_or(GetCurrentTransactionStartTimestamp());
  const std::string rows = frozen::condition_or(definition, definition.frozen_where, time, "true");
  for (const OutputColumn& column : present) {
    const auto successor = std::ranges::find(wanted, column.name, &OutputColumn::name);
    const bool stays = successor != wanted.end();
    if (stays && successor->type == column.type) continue;
    const int64 count =
        stays ? count_altered(definition.table, rows, column, successor->type)
              : frozen::count_where(definition.table, rows, format("num_nulls({}) = 1", column.name));
    if (count == 0) continue;
    throw pg::Error(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        format("column {} would lose its value in {}", column.name,
               frozen::rows_in_words(count, definition.table)),
        stays ? format("Type {} cannot hold those values exactly.", successor->type)
              : "The new query has no column of that name.",
        stays ? "Round, correct or delete those rows first, or choose a wider type."
              : "Rename it first with ALTER TABLE, or set it to NULL in those rows, or delete them.");
  }
}

void refuse_thawing(const Definition& definition, int64 count) {
  const int64 thawed = count > 0 ? count - frozen::count_rows(definition) : 0;
  if (thawed <= 0) return;
  throw pg::Error(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                  format("the change would discard {}", frozen::rows_in_words(thawed, definition.table)),
                  format("With the new column types, and the TimeZone of this session, they no longer meet "
                         "{}. Correct or delete them first, or change the condition.",
                         definition.frozen_where));
}

void refuse_using_under_frozen_rows(Oid table, const std::set<std::string>& changed,
                                    const std::string& column) {
  PG(check_stack_depth());
  for (const Oid reader : readers_of_values(table, changed)) {
    const auto definition = catalog::find_definition(reader);
    if (!definition) continue;
    int64 frozen_rows = 0;
    immediate::hiding_errors(reader, [&] { frozen_rows = frozen::count_rows(*definition); });
    if (frozen_rows > 0) {
      throw pg::Error(
          ERRCODE_FEATURE_NOT_SUPPORTED,
          format("cannot convert column {} with USING, since the frozen rows of stream table {} depend on it",
                 pg::quote_name(column), pg::relation_name(reader)),
          "Frozen rows cannot be derived again, so they would keep the old values.",
          "Change the type without USING, and then UPDATE both the source and the frozen rows.");
    }
    refuse_using_under_frozen_rows(reader, outputs_affected(*definition, changed), column);
  }
}

}  // namespace pg_trickle::api
