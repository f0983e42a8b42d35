#include "pg_trickle/refresh/frozen_keys.hpp"

#include "pg_trickle/pg/countable.hpp"
#include "pg_trickle/pg/rows.hpp"
#include "pg_trickle/refresh/row_test.hpp"

namespace pg_trickle::refresh {
namespace {

delta::Lineage lineage_of(const delta::Plan& plan, const analyze::FrozenWhere& condition) {
  delta::ColumnList outputs;
  for (const int position : condition.positions()) outputs.push_back(plan.stages.back().columns.at(position));
  return trace_keys(plan, outputs);
}

}  // namespace

bool succeeds(const std::function<void()>& step) {
  try {
    IsInParallelMode() ? step() : pg::in_subtransaction(step);
  } catch (const pg::Error& error) {
    if (!pg::is_query_error(error)) throw;
    return false;
  }
  return true;
}

Edges edges_of(const analyze::Analysis& analysis, const analyze::FrozenWhere& threshold) {
  const delta::Query& query = analysis.plan.query;
  Edges found;
  // The search may fail, and a parallel query could not go on.
  if (IsInParallelMode()) return found;
  for (const auto& source : lineage_of(analysis.plan, threshold).sources) {
    const auto key = ordered_key(query, source.second.keys[0], source.second);
    if (!key) continue;
    const Oid table = analysis.sources[source.first].relid;
    const Oid type = PG(get_atttype(table, static_cast<AttrNumber>(query.columns[key->of].attnum)));
    if (!pg::is_countable(type)) continue;
    succeeds([&] {
      const OfColumn is_past(delta::sql("NOT {}", threshold.test(source.second.keys)), *key, type);
      const auto [least, greatest] = pg::ordinary_values(type);
      const int64 first = pg::first_where(least, greatest, [&](int64 value) { return is_past(value) != 0; });
      if (first > least && first < greatest && is_past.rises_around(first))
        found[source.first] = {key->of, type, first};
    });
  }
  return found;
}

delta::Exprs before(const Edges& edges) {
  delta::Exprs tests;
  for (const auto& [source, edge] : edges) tests.push_back(compared(edge.column, "<", edge.value, edge.type));
  return tests;
}

delta::Exprs not_before(const Edges& edges) {
  delta::Exprs tests;
  for (const auto& [source, edge] : edges)
    tests.push_back(compared(edge.column, ">=", edge.value, edge.type));
  return tests;
}

FrozenKeys::FrozenKeys(const analyze::Analysis& analysis, analyze::FrozenWhere condition)
    : analysis_(analysis),
      condition_(std::move(condition)),
      lineage_(lineage_of(analysis.plan, condition_)) {}

const delta::ColumnList* FrozenKeys::in_stage(size_t stage) const {
  const auto found = lineage_.stages.find(static_cast<int>(stage));
  return found != lineage_.stages.end() ? &found->second : nullptr;
}

const delta::Derivation* FrozenKeys::in_source(int source) const {
  const auto found = lineage_.sources.find(source);
  return found != lineage_.sources.end() ? &found->second : nullptr;
}

delta::Expr FrozenKeys::frozen(TimestampTz time, const delta::ColumnList& keys) const {
  return time != 0 ? condition_.at(time).test(keys) : delta::Expr{"false"};
}

delta::Expr FrozenKeys::frozen_in(Period period, const delta::ColumnList& keys) const {
  if (!period) return {"false"};
  return delta::sql("({} AND NOT {})", frozen(period.to, keys), frozen(period.from, keys));
}

const Edges& FrozenKeys::edges(TimestampTz time) {
  const auto [entry, is_new] = edges_.try_emplace(time);
  if (const auto threshold = is_new && time != 0 ? condition_.clock_threshold() : std::nullopt)
    entry->second = edges_of(analysis_, threshold->at(time));
  return entry->second;
}

// Once some rows are frozen, others can join them only by the test that reads the clock.
delta::Exprs FrozenKeys::bounds(Period period) {
  using delta::operator+;
  return period.from != 0 ? not_before(edges(period.from)) + before(edges(period.to)) : delta::Exprs{};
}

bool FrozenKeys::may_have_rows(Period period) {
  if (!period || period.from == 0) return static_cast<bool>(period);
  if (!condition_.advances(period.from, period.to)) return false;
  // A key that counts whole hours, say, has none between most times. Keys can also come from elsewhere.
  const auto unites = [](const delta::Stage& stage) {
    return std::ranges::any_of(nodes(stage.body), [](const delta::Node* node) {
      return node->as<delta::Union>() != nullptr && node->inputs.size() > 1;
    });
  };
  const Edges& first = edges(period.from);
  const Edges& last = edges(period.to);
  const bool tells_all = first.size() == analysis_.plan.captured.size() ||
                         (!first.empty() && std::ranges::none_of(analysis_.plan.stages, unites));
  const auto value = [](const Edges::value_type& edge) { return std::pair(edge.first, edge.second.value); };
  return first.empty() || !tells_all || !std::ranges::equal(first, last, {}, value, value);
}

std::optional<bool> FrozenKeys::has_rows_in(Period period, int source, const analyze::Leaf& partition) {
  if (!may_have_rows(period)) return false;
  if (!edges(period.from).contains(source) || !edges(period.to).contains(source)) return std::nullopt;
  const Edge& first = edges(period.from).at(source);
  const auto range = std::ranges::find(partition.ranges, analysis_.plan.query.columns[first.column].attnum,
                                       &analyze::KeyRange::attnum);
  return range == partition.ranges.end() ||
         (range->highest >= first.value && range->lowest < edges(period.to).at(source).value);
}

FrozenTest::FrozenTest(const analyze::FrozenWhere& condition, TupleDesc rows, delta::ColumnList columns,
                       delta::ColumnId unused, const delta::Derivation& derivation)
    : timed_(pg::make_slot(pg::numbered_columns(rows, {{"time", TIMESTAMPTZOID}}))), test_([&] {
        columns.resize(rows->natts, unused);
        columns.push_back(unused + 1);
        return on_rows(condition.test(derivation.keys, unused + 1), timed_->tts_tupleDescriptor, columns,
                       derivation.steps);
      }()) {}

bool FrozenTest::operator()(TupleTableSlot* row, TimestampTz time) const {
  const int count = timed_->tts_tupleDescriptor->natts - 1;
  ExecClearTuple(timed_);
  std::copy_n(row->tts_values, count, timed_->tts_values);
  std::copy_n(row->tts_isnull, count, timed_->tts_isnull);
  timed_->tts_values[count] = TimestampTzGetDatum(time);
  timed_->tts_isnull[count] = false;
  return test_.holds(ExecStoreVirtualTuple(timed_));
}

}  // namespace pg_trickle::refresh
