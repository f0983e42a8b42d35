#include "pg_trickle/api/frozen.hpp"

#include "pg_trickle/api/ddl/migration.hpp"
#include "pg_trickle/api/lifecycle/define.hpp"
#include "pg_trickle/catalog/watermark.hpp"
#include "pg_trickle/delta/rewrite.hpp"
#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/maintenance/at_commit.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/refresh/context.hpp"
#include "pg_trickle/refresh/freezing.hpp"
#include "pg_trickle/refresh/frozen_guard.hpp"
#include "pg_trickle/refresh/reconcile.hpp"
#include "pg_trickle/refresh/withdrawal.hpp"

extern "C" {
#include <catalog/pg_partitioned_table.h>
#include <replication/logicalworker.h>
}

namespace pg_trickle::api {
namespace {

using catalog::Definition;
using fmt::format;

std::vector<std::string> plain_names(const std::vector<OutputColumn>& columns) {
  std::vector<std::string> names;
  names.reserve(columns.size());
  for (const OutputColumn& column : columns) names.push_back(column.plain_name);
  return names;
}

// As of the watermark, and in terms of the table's columns. Needs the pinned settings.
std::string frozen_rows_sql(const Definition& definition, TimestampTz watermark) {
  const pg::OpenRelation table(definition.table, AccessShareLock);
  return analyze::FrozenWhere(definition.frozen_where, pg::live_columns(table.get()))
      .at(watermark)
      .text(plain_names(columns_of(definition.table)));
}

// A value survives if it comes back from its new type. Not every pair of types has a way back, nor every type
// an equality.
int64 count_altered(const std::string& frozen_rows, const OutputColumn& column, const std::string& type) {
  const auto bare = [](const std::string& name) { return name.substr(0, name.find(" COLLATE ")); };
  const std::string converted = format("{}::{}", column.name, bare(type));
  const std::string back = format("{}::{}", converted, bare(column.type));
  int64 count = 0;
  for (const std::string& differs :
       {format("{} <> {}", back, column.name), format("{}::text <> {}::text", back, column.name),
        format("{}::text <> {}::text", converted, column.name)}) {
    const std::string sql = format("SELECT count(*) FROM {} AND {}", frozen_rows, differs);
    if (refresh::succeeds([&] { count = std::stoll(pg::select_latest(sql)[0][0]); })) break;
  }
  return count;
}

// How many frozen rows would not be so under `condition`.
int64 count_thawing(const Definition& definition, const std::string& condition) {
  const auto watermark = catalog::find_watermark(definition);
  if (!watermark) return 0;
  const refresh::AsOwner owner(definition);
  const refresh::InContext stored({.stored = {{definition.table}}});
  Definition changed = definition;
  changed.frozen_where = condition;
  std::string kept = "false";
  try {
    if (!condition.empty()) pg::in_subtransaction([&] { kept = frozen_rows_sql(changed, *watermark); });
  } catch (const pg::Error& error) {
    // It needs a column that these rows do not have.
    if (!pg::is_query_error(error)) throw;
  }
  return std::stoll(pg::select_latest(format("SELECT count(*) FROM {} WHERE ({}) AND ({}) IS NOT TRUE",
                                             pg::relation_name(definition.table),
                                             frozen_rows_sql(definition, *watermark), kept))[0][0]);
}

std::string frozen_rows_of(int64 count, Oid table) {
  return format("{} frozen row{} of stream table {}", count, count == 1 ? "" : "s", pg::relation_name(table));
}

// The rows that are about to freeze must have their pending changes, but keep what retention has just taken.
void catch_up_before_freezing(const Definition& old) {
  if (old.query_view == InvalidOid || !pg::may_have_rows(old.table)) return;
  bool is_current = false;
  refresh::succeeds([&] {
    if (refresh::may_have_lost_rows(*refresh::compile(old))) return;
    refresh::refresh(old.table, {});
    is_current = true;
  });
  if (is_current) return;
  pg::warn(
      format("rows of stream table {} may freeze without their latest changes", pg::relation_name(old.table)),
      "A source may have lost rows since the last refresh, so each row that freezes is the stored or the "
      "recomputed one, whichever rests on more source rows.",
      "Call pgtrickle.recompute_frozen() for the rows whose source rows are all there.");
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
    if (node->as<delta::Shared>() != nullptr) return true;
    return node->as<delta::Scan>() != nullptr &&
           std::ranges::any_of(node->columns, [&](delta::ColumnId column) {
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

// One statement's test of its rows. It has no destructor.
struct RowCheck {
  pg::RowExpression is_frozen;
  bool needs_owner;  // it reads settings, or text as a type whose input may run code
  // Where erased rows are logged, the positions of the columns by which they are known.
  std::optional<refresh::ErasureLog> log{};
  std::span<int> key{};
};

// Nothing if the query cannot be planned, which must not keep a user from erasing a row.
template <class Result>
std::optional<Result> ask_freezing(const Definition& definition,
                                   Result (refresh::Freezing::*question)() const) {
  const refresh::AsOwner owner(definition);
  std::optional<Result> answer;
  refresh::succeeds([&] { answer = (refresh::Freezing(*refresh::compile(definition), false).*question)(); });
  return answer;
}

void prepare_erasure_log(const Definition& definition, RowCheck& check) {
  const refresh::ErasureLog log(definition);
  if (!log.is_in_use(nullptr)) return;
  const auto key = ask_freezing(definition, &refresh::Freezing::row_key);
  if (!key) return log.clear();
  check.log = log;
  check.key = {static_cast<int*>(PG(palloc(key->size() * sizeof(int)))), key->size()};
  std::ranges::copy(*key, check.key.begin());
}

// An update erases the row that it replaces if it changes the key.
void log_erasure(const RowCheck& check, const TriggerData& event) {
  if (!check.log || TRIGGER_FIRED_BY_INSERT(event.tg_event)) return;
  const Datum old_key = refresh::key_digest(event.tg_trigslot, check.key);
  if (TRIGGER_FIRED_BY_UPDATE(event.tg_event)) {
    const Datum new_key = refresh::key_digest(event.tg_newslot, check.key);
    if (PG(datum_image_eq(old_key, new_key, false, -1))) return;
  }
  check.log->add(old_key);
}

// A stream table without a key passes an update on as a delete and an insert.
void require_key_over_stream_tables(const Definition& definition, refresh::Past& past) {
  const std::string earlier = refresh::guarded_condition(definition.table);
  const bool is_new = !refresh::has_frozen_guard(definition.table) ||
                      (!earlier.empty() && earlier != definition.frozen_where);
  if (!is_new || !past.keys().condition().holds_by_state() || past.has_key() || !past.is_row_wise()) return;
  for (const auto& source : past.plan().captured) {
    const Oid upstream = past.analysis().sources[source.first].relid;
    if (past.keys().in_source(source.first) == nullptr || !catalog::find_definition(upstream)) continue;
    throw pg::Error(
        ERRCODE_INVALID_PARAMETER_VALUE, "invalid frozen_where",
        format("The query has no key, so a frozen row that changes in {} could not be told from a new one.",
               pg::relation_name(upstream)),
        "Select the primary key of each table that the rows come from, here and upstream.");
  }
}

RowCheck* make_row_check(const Definition& definition, TimestampTz watermark, TupleDesc columns) {
  const refresh::AsOwner owner(definition);
  pg::Bindings names;
  for (int i = 0; i < columns->natts; ++i) {
    if (!TupleDescAttr(columns, i)->attisdropped)
      names[NameStr(TupleDescAttr(columns, i)->attname)] = pg::column_of(columns, i);
  }
  Node* test = pg::parse_expression(frozen_rows_sql(definition, watermark), names);
  return new (PG(palloc(sizeof(RowCheck))))
      RowCheck{pg::RowExpression(test), PG(contain_mutable_functions(test))};
}

bool is_range_partitioned(Oid table) {
  const pg::CatalogRow<FormData_pg_partitioned_table> key(PARTRELID, table);
  return key && key->partstrat == PARTITION_STRATEGY_RANGE;
}

}  // namespace

void parse_frozen_where(const std::string& text, Query* query, Definition& definition) {
  definition.frozen_where.clear();
  if (text.find_first_not_of(" \t\r\n") == std::string::npos) return;
  const analyze::FrozenWhere condition(text, PG(ExecCleanTypeFromTL(query->targetList)));
  condition.refuse_foreign_input();
  definition.frozen_where = condition.text(plain_names(columns_of(query)));
}

void check_frozen_where(refresh::Compiled& compiled) {
  const Definition& definition = compiled.definition;
  if (definition.frozen_where.empty()) return;
  const refresh::AsOwner owner(definition);
  const analyze::FrozenWhere condition = refresh::frozen_where(definition);
  refresh::Past past(compiled, condition);
  const delta::Plan& plan = past.plan();
  const std::vector<std::string>& names = plan.stages.back().column_names;
  for (const int position : condition.positions()) {
    const std::string why = why_not_key(plan, plan.stages.back().columns.at(position));
    if (!why.empty())
      analyze::refuse_frozen_where(
          format("Column {} {}, so its rows cannot be frozen apart from the others.", names[position], why));
  }
  require_key_over_stream_tables(definition, past);
}

// It may fail for the very reason that the table is being changed.
void catch_up_frozen_rows(const Definition& definition) {
  if (catalog::find_watermark(definition)) refresh::succeeds([&] { refresh::refresh(definition.table, {}); });
}

void catch_up_frozen_readers(Oid table, const std::set<std::string>& columns) {
  PG(check_stack_depth());
  for (const Oid reader : column_readers(table, columns)) {
    const auto definition = catalog::find_definition(reader);
    if (!definition) continue;
    // A rebuild would keep the source locked for long.
    if (const auto state = state::find_state(reader); state && !state->gap)
      immediate::hiding_errors(reader, [&] { catch_up_frozen_rows(*definition); });
    const std::vector<std::string> outputs = plain_names(columns_of(reader));
    catch_up_frozen_readers(reader, {outputs.begin(), outputs.end()});
  }
}

void prepare_frozen_rows(const Definition& old, Definition& wanted) {
  if (old.frozen_where.empty()) return wanted.frozen_where.empty() ? void() : catch_up_before_freezing(old);
  // A user who has deleted the frozen rows to make way for the change must not find new ones.
  const int64 thawing = old.frozen_where != wanted.frozen_where ? count_thawing(old, wanted.frozen_where) : 0;
  if (thawing > 0) {
    throw pg::Error(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        format("{} frozen_where would discard {}", wanted.frozen_where.empty() ? "removing" : "changing",
               frozen_rows_of(thawing, old.table)),
        "The query's present result would take their place, without the history whose source rows "
        "are gone, and without any corrections.",
        "Delete those rows first, in the same transaction.");
  }
  if (!wanted.frozen_where.empty()) catch_up_frozen_rows(old);
  // The rows' keys may change. Whatever is missing now counts as erased.
  refresh::ErasureLog(old).clear();
  if (old.frozen_where != wanted.frozen_where)
    state::record_gap(old.table, {catalog::Gap::FrozenWhereChanged});
  if (wanted.frozen_where.empty()) {
    catalog::forget_watermark(old.table);
    catalog::forget_doubt(old.table);
  }
  const Definition stored = catalog::find_definition(old.table).value_or(old);
  std::tie(wanted.frozen_at, wanted.doubted_from, wanted.doubted_to) =
      std::tie(stored.frozen_at, stored.doubted_from, stored.doubted_to);
}

void refuse_losing_frozen_values(const Definition& definition, const std::vector<OutputColumn>& wanted) {
  const std::vector<OutputColumn> present = columns_of(definition.table);
  if (definition.frozen_where.empty() || present == wanted) return;
  const refresh::AsOwner owner(definition);
  // During a migration its query may be a stand-in.
  const refresh::InContext stored({.stored = {{definition.table}}});
  // A table that awaits its definition has no watermark, and keeps whatever meets the condition.
  const auto watermark = catalog::find_watermark(definition);
  if (!watermark && definition.query_view != InvalidOid) return;
  std::string frozen = "true";
  refresh::succeeds([&] {
    frozen = frozen_rows_sql(definition, watermark.value_or(GetCurrentTransactionStartTimestamp()));
  });
  const std::string rows = format("{} WHERE ({})", pg::relation_name(definition.table), frozen);
  for (const OutputColumn& column : present) {
    const auto successor = std::ranges::find(wanted, column.name, &OutputColumn::name);
    const bool stays = successor != wanted.end();
    if (stays && successor->type == column.type) continue;
    const int64 count =
        stays ? count_altered(rows, column, successor->type)
              : std::stoll(pg::select_latest(
                    format("SELECT count(*) FROM {} AND num_nonnulls({}) = 1", rows, column.name))[0][0]);
    if (count == 0) continue;
    throw pg::Error(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        format("column {} would lose its value in {}", column.name, frozen_rows_of(count, definition.table)),
        stays ? format("Type {} cannot hold those values exactly.", successor->type)
              : "The new query has no column of that name.",
        stays ? "Round, correct or delete those rows first, or choose a wider type."
              : "Rename it first with ALTER TABLE, or set it to NULL in those rows, or delete them.");
  }
}

// The guard of its frozen rows stays, idle, as the mark by which it can be given a query again.
bool outlive_query(Oid table) {
  const std::string name = pg::relation_name(table);
  if (!refresh::has_frozen_guard(table) || !pg::may_have_rows(table)) return false;
  std::set<Oid> derived;
  pg::scan(
      DependRelationId, DependReferenceIndexId, {RelationRelationId, table}, nullptr,
      [&](Relation, HeapTuple tuple) {
        const auto* use = pg::form<FormData_pg_depend>(tuple);
        if (use->classid == RelationRelationId &&
            (refresh::is_row_index(use->objid) || PG(get_rel_namespace(use->objid)) == pg::store_schema()))
          derived.insert(use->objid);
      });
  pg::execute_as_store_owner("DROP TRIGGER IF EXISTS pgtrickle_guard ON " + name);
  for (const Oid relid : derived) {
    const ObjectAddress address{RelationRelationId, relid, 0};
    if (pg::relation_owner(relid) == InvalidOid) continue;
    PG(LockRelationOid(relid, AccessExclusiveLock));
    PG(performDeletion(&address, DROP_CASCADE, PERFORM_DELETION_INTERNAL | PERFORM_DELETION_QUIETLY));
    PG(CommandCounterIncrement());
  }
  state::forget(table);
  maintenance::narrow_at_commit();
  catalog::announce_definition(table);
  pg::notice(
      format("stream table {} loses its query, and stays as a plain table for its frozen rows", name), "",
      "Drop it, or give it a query and frozen_where again with pgtrickle.create_or_replace_stream_table().");
  return true;
}

void refuse_adopting_without_condition(const Definition& wanted) {
  const std::string name = pg::relation_name(wanted.table);
  if (!refresh::has_frozen_guard(wanted.table)) return;
  const refresh::AsOwner owner(wanted);
  const auto rows_under = [&](const std::string& condition, std::string otherwise) {
    Definition with = wanted;
    with.frozen_where = condition;
    if (!condition.empty())
      refresh::succeeds([&] { otherwise = frozen_rows_sql(with, GetCurrentTransactionStartTimestamp()); });
    return otherwise;
  };
  const std::string earlier = refresh::guarded_condition(wanted.table);
  const int64 count = std::stoll(
      pg::select_latest(format("SELECT count(*) FROM {} WHERE ({}) AND ({}) IS NOT TRUE", name,
                               rows_under(earlier, "true"), rows_under(wanted.frozen_where, "false")))[0][0]);
  if (count == 0) return;
  // A dump of chosen tables from 0.88.0 does not say which rows were frozen.
  if (earlier.empty() && !wanted.frozen_where.empty()) {
    return pg::warn(
        format("the query's result replaces the rows of {} that do not meet frozen_where: {}", name, count),
        "Any of them that were frozen under a wider condition are discarded.",
        "To keep those, roll back and give that condition.");
  }
  throw pg::Error(
      ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
      format("{} frozen_where would discard {}", wanted.frozen_where.empty() ? "a query without" : "this",
             frozen_rows_of(count, wanted.table)),
      earlier.empty() ? "" : format("They were frozen by {}.", earlier),
      "Give the earlier frozen_where again, or delete those rows first.");
}

std::string doubted_rows(const Definition& definition) {
  if (definition.doubted_to == 0 || definition.frozen_where.empty()) return "";
  const refresh::AsOwner owner(definition);
  return format("{} AND NOT {}", frozen_rows_sql(definition, definition.doubted_to),
                frozen_rows_sql(definition, definition.doubted_from));
}

std::string renamed_frozen_where(const Definition& definition) {
  if (definition.frozen_where.empty()) return "";
  const refresh::AsOwner owner(definition);
  return refresh::frozen_where(definition).text(plain_names(columns_of(definition.table)));
}

int64 count_frozen_rows(const Definition& definition) { return count_thawing(definition, ""); }

void refuse_thawing(const Definition& definition, int64 count) {
  const int64 thawed = count > 0 ? count - count_frozen_rows(definition) : 0;
  if (thawed <= 0) return;
  throw pg::Error(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                  format("the change would discard {}", frozen_rows_of(thawed, definition.table)),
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
    immediate::hiding_errors(reader, [&] { frozen_rows = count_frozen_rows(*definition); });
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

bool admit_write(Oid table) {
  if (!refresh::has_frozen_guard(table)) return false;
  // The watermark and the condition must stand until the write is committed.
  pg::lock(pg::Lock::Refresh, table);
  const auto definition = catalog::find_definition(table);
  if (!definition || !catalog::find_watermark(*definition)) return false;
  catalog::copy_watermark_to_definition(table);
  // A frozen row may hide a live one with its key.
  if (ask_freezing(*definition, &refresh::Freezing::shadows).value_or(true))
    state::record_gap(table, {catalog::Gap::FrozenWhereChanged});
  return true;
}

void check_written_row(FunctionCallInfo fcinfo) {
  const auto& event = *reinterpret_cast<TriggerData*>(fcinfo->context);
  const auto definition = catalog::find_definition(RelationGetRelid(event.tg_relation));
  // A subscription writes past the guard, and every refresh then rebuilds.
  if (!definition || IsLogicalWorker()) return;
  if (fcinfo->flinfo->fn_extra == nullptr) {
    const auto watermark = catalog::find_watermark(*definition);
    if (!watermark) return;
    const pg::AllocateIn with_the_statement(fcinfo->flinfo->fn_mcxt);
    RowCheck* made = make_row_check(*definition, *watermark, event.tg_relation->rd_att);
    prepare_erasure_log(*definition, *made);
    fcinfo->flinfo->fn_extra = made;
  }
  const RowCheck& check = *static_cast<RowCheck*>(fcinfo->flinfo->fn_extra);
  std::optional<refresh::AsOwner> owner;
  if (check.needs_owner) owner.emplace(*definition);
  const bool was_frozen = check.is_frozen.holds(event.tg_trigslot);
  if (was_frozen && (!TRIGGER_FIRED_BY_UPDATE(event.tg_event) || check.is_frozen.holds(event.tg_newslot)))
    return log_erasure(check, event);
  throw pg::Error(
      ERRCODE_WRONG_OBJECT_TYPE,
      format(fmt::runtime(was_frozen ? "cannot unfreeze a row of stream table {}"
                                     : "cannot change a row of stream table {} that is not frozen"),
             pg::relation_name(definition->table)),
      format("Only rows that met {} at the last refresh may be written.", definition->frozen_where),
      was_frozen ? "Delete the row, and change the tables that the query reads."
                 : "Change the tables that the query reads.");
}

void before_truncate(const Definition& definition) {
  if (definition.frozen_where.empty()) return;
  if (const int64 count = count_frozen_rows(definition); count > 0) {
    pg::warn("TRUNCATE discards " + frozen_rows_of(count, definition.table),
             "The next refresh fills the table from what its sources still hold.", "Roll back to keep them.");
  }
  catalog::forget_watermark(definition.table);
  catalog::forget_doubt(definition.table);
  refresh::ErasureLog(definition).clear();
}

void notice_partitions(const refresh::Compiled& compiled) {
  const std::string name = pg::relation_name(compiled.definition.table);
  const std::vector<delta::Stage>& stages = compiled.plan().stages;
  bool says_history =
      compiled.definition.frozen_where.empty() && std::ranges::any_of(stages, [](const delta::Stage& stage) {
        return stage.body->as<delta::Aggregate>() != nullptr;
      });
  for (const auto& entry : compiled.plan().captured) {
    const capture::SourceId source = compiled.analysis.sources[entry.first];
    if (source.only || !is_range_partitioned(source.relid)) continue;
    if (std::exchange(says_history, false)) {
      pg::notice(format("when a partition of {} is dropped, its rows will leave {} too",
                        pg::relation_name(source.relid), name),
                 "",
                 "To keep that history, group by time and give a condition such as frozen_where => 'day < "
                 "current_date - 7'.");
    }
    if (std::ranges::none_of(stages, &delta::Stage::is_recomputed) &&
        !refresh::can_withdraw_partitions(compiled, entry.first)) {
      pg::notice(format("{} will be recomputed when a partition of {} is dropped, detached or truncated",
                        name, pg::relation_name(source.relid)),
                 "",
                 "That is not needed if the query selects or groups by the partition key, or a date_trunc() "
                 "or date_bin() of it.");
    }
  }
}

}  // namespace pg_trickle::api
