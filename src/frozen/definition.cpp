#include "pg_trickle/frozen/definition.hpp"

#include "pg_trickle/catalog/watermark.hpp"
#include "pg_trickle/frozen/erasures.hpp"
#include "pg_trickle/frozen/survey.hpp"
#include "pg_trickle/maintenance/at_commit.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/refresh/reconcile.hpp"

namespace pg_trickle::frozen {
namespace {

using fmt::format;

// How many frozen rows would not be so under `condition`.
int64 count_thawing(const Definition& definition, const std::string& condition) {
  const auto watermark = catalog::find_watermark(definition);
  if (!watermark) return 0;
  const refresh::AsOwner owner(definition);
  return count_where(definition.table, condition_at(definition, *watermark),
                     condition_or(definition, condition, *watermark, "false"));
}

// The rows that are about to freeze must have their pending changes, but keep what retention has just taken.
void catch_up_before_freezing(const Definition& old) {
  if (old.query_view == InvalidOid || !pg::may_have_rows(old.table)) return;
  bool is_current = false;
  pg::succeeds([&] {
    if (may_have_lost_rows(*refresh::compile(old))) return;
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

// A stream table without a key passes an update on as a delete and an insert.
void require_key_over_stream_tables(const Definition& definition, const Keys& keys) {
  const std::string earlier = guarded_condition(definition.table);
  const bool is_new =
      !has_guard(definition.table) || (!earlier.empty() && earlier != definition.frozen_where);
  if (!is_new || !keys.condition.holds_by_state() || keys.result_key || !keys.is_row_wise()) return;
  for (const auto& source : keys.lineage.sources) {
    const Oid upstream = keys.analysis.sources[source.first].relid;
    if (!catalog::find_definition(upstream)) continue;
    throw pg::Error(
        ERRCODE_INVALID_PARAMETER_VALUE, "invalid frozen_where",
        format("The query has no key, so a frozen row that changes in {} could not be told from a new one.",
               pg::relation_name(upstream)),
        "Select the primary key of each table that the rows come from, here and upstream.");
  }
}

}  // namespace

std::string condition_at(const Definition& definition, TimestampTz time) {
  const pg::OpenRelation table(definition.table, AccessShareLock);
  return analyze::FrozenWhere(definition.frozen_where, pg::live_columns(table.get())).at(time).text();
}

std::string condition_or(Definition table, const std::string& condition, TimestampTz time,
                         std::string otherwise) {
  table.frozen_where = condition;
  if (!condition.empty()) pg::succeeds([&] { otherwise = condition_at(table, time); });
  return otherwise;
}

// During a migration the table's query may be a stand-in.
int64 count_where(Oid table, const std::string& condition, const std::string& but_not) {
  const refresh::InContext stored({.stored = {{table}}});
  return std::stoll(pg::select_latest(format("SELECT count(*) FROM {} WHERE ({}) AND ({}) IS NOT TRUE",
                                             pg::relation_name(table), condition, but_not))[0][0]);
}

int64 count_rows(const Definition& definition) { return count_thawing(definition, ""); }

std::string rows_in_words(int64 count, Oid table) {
  return format("{} frozen row{} of stream table {}", count, count == 1 ? "" : "s", pg::relation_name(table));
}

std::string doubted_rows(const Definition& definition) {
  if (definition.doubted_to == 0 || definition.frozen_where.empty()) return "";
  const refresh::AsOwner owner(definition);
  return format("{} AND NOT {}", condition_at(definition, definition.doubted_to),
                condition_at(definition, definition.doubted_from));
}

void parse_condition(const std::string& text, Query* query, Definition& definition) {
  definition.frozen_where.clear();
  if (text.find_first_not_of(" \t\r\n") == std::string::npos) return;
  const analyze::FrozenWhere condition(text, PG(ExecCleanTypeFromTL(query->targetList)));
  condition.refuse_foreign_input();
  definition.frozen_where = condition.text();
}

void check_condition(Compiled& compiled) {
  const Definition& definition = compiled.definition;
  if (definition.frozen_where.empty()) return;
  const refresh::AsOwner owner(definition);
  const Keys keys(compiled);
  const delta::Stage& table = keys.plan.stages.back();
  for (const int position : keys.condition.positions()) {
    const std::string why = why_not_key(keys.plan, table.columns.at(position));
    if (!why.empty())
      analyze::refuse_frozen_where(format("Column {} {}, so its rows cannot be frozen apart from the others.",
                                          table.column_names[position], why));
  }
  require_key_over_stream_tables(definition, keys);
}

// It may fail for the very reason that the table is being changed.
void catch_up(const Definition& definition) {
  if (catalog::find_watermark(definition)) pg::succeeds([&] { refresh::refresh(definition.table, {}); });
}

std::string renamed_condition(const Definition& definition) {
  if (definition.frozen_where.empty()) return "";
  const refresh::AsOwner owner(definition);
  return condition_of(definition)
      .text(pg::live_columns(pg::OpenRelation(definition.table, AccessShareLock).get()));
}

void prepare_change(const Definition& old, Definition& wanted) {
  if (old.frozen_where.empty()) return wanted.frozen_where.empty() ? void() : catch_up_before_freezing(old);
  // A user who has deleted the frozen rows to make way for the change must not find new ones.
  const int64 thawing = old.frozen_where != wanted.frozen_where ? count_thawing(old, wanted.frozen_where) : 0;
  if (thawing > 0) {
    throw pg::Error(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        format("{} frozen_where would discard {}", wanted.frozen_where.empty() ? "removing" : "changing",
               rows_in_words(thawing, old.table)),
        "The query's present result would take their place, without the history whose source rows "
        "are gone, and without any corrections.",
        "Delete those rows first, in the same transaction.");
  }
  if (!wanted.frozen_where.empty()) catch_up(old);
  // The rows' keys may change. Whatever is missing now counts as erased.
  ErasureLog(old).clear();
  if (old.frozen_where != wanted.frozen_where)
    state::record_gap(old.table, {catalog::Gap::FrozenWhereChanged});
  if (wanted.frozen_where.empty()) catalog::forget_watermark(old.table);
  const Definition stored = catalog::find_definition(old.table).value_or(old);
  std::tie(wanted.frozen_at, wanted.doubted_from, wanted.doubted_to) =
      std::tie(stored.frozen_at, stored.doubted_from, stored.doubted_to);
}

// The guard of its frozen rows stays, idle, as the mark by which it can be given a query again.
bool outlive_query(Oid table) {
  const std::string name = pg::relation_name(table);
  if (!has_guard(table) || !pg::may_have_rows(table)) return false;
  std::set<Oid> derived;
  for (const auto& use : pg::dependants_of(RelationRelationId, table)) {
    if (use.classid == RelationRelationId &&
        (refresh::is_row_index(use.objid) || PG(get_rel_namespace(use.objid)) == pg::store_schema()))
      derived.insert(use.objid);
  }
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

void check_adoption(const Definition& wanted) {
  const std::string name = pg::relation_name(wanted.table);
  if (!has_guard(wanted.table)) return;
  const refresh::AsOwner owner(wanted);
  const TimestampTz now = GetCurrentTransactionStartTimestamp();
  const std::string earlier = guarded_condition(wanted.table);
  const int64 count = count_where(wanted.table, condition_or(wanted, earlier, now, "true"),
                                  condition_or(wanted, wanted.frozen_where, now, "false"));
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
             rows_in_words(count, wanted.table)),
      earlier.empty() ? "" : format("They were frozen by {}.", earlier),
      "Give the earlier frozen_where again, or delete those rows first.");
}

}  // namespace pg_trickle::frozen
