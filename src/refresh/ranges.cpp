#include "pg_trickle/refresh/ranges.hpp"

#include "pg_trickle/pg/countable.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"

extern "C" {
#include <catalog/pg_partitioned_table.h>
}

namespace pg_trickle::refresh {
namespace {

using changes::Withdrawal;
using Span = std::pair<int64, int64>;

// An expression of an OrderedKey, as a function of the source's column. Both must be countable.
class OfColumn {
 public:
  OfColumn(const delta::Expr& value, const delta::OrderedKey& key, Oid column_type)
      : column_type_(column_type),
        expression_(on_rows(
            value, nullptr, {}, column_type,
            std::vector{delta::Computed{key.of, delta::reference(kParameter)}} + key.derivation.steps)) {}

  [[nodiscard]] Oid type() const { return expression_.type(); }

  // A boolean counts as 0 or 1.
  int64 operator()(int64 column) const {
    if (const auto result = expression_.value(nullptr, Int64GetDatum(column)))
      return pg::number_of(*result, type());
    throw pg::Error(ERRCODE_NULL_VALUE_NOT_ALLOWED, "a key is null for a value that is not");
  }

  // False if a change of the clocks near that value makes it fall. Clocks change at a whole minute. They go
  // back by less than three hours, or until 1996 by less than two days.
  [[nodiscard]] bool rises_around(int64 column) const {
    if (column_type_ != TIMESTAMPOID && column_type_ != TIMESTAMPTZOID) return true;
    constexpr int64 kYear1996 = -1461 * USECS_PER_DAY;
    const int64 reach = column < kYear1996 ? 2 * USECS_PER_DAY : 3 * USECS_PER_HOUR;
    for (int64 minute = column - column % USECS_PER_MINUTE - reach; minute <= column + reach;
         minute += USECS_PER_MINUTE) {
      if ((*this)(minute) < (*this)(minute - 1)) return false;
    }
    return true;
  }

 private:
  Oid column_type_;
  pg::RowExpression expression_;
};

delta::Expr compared(delta::ColumnId column, const char* comparison, int64 number, Oid type) {
  const pg::LocalSettings settings;
  pg::print_exactly(settings);
  const char* constant = PG(deparse_expression(
      pg::node(makeConst(type, -1, InvalidOid, get_typlen(type), Int64GetDatum(number), false, true)), NIL,
      false, false));
  return {fmt::format("{} OPERATOR(pg_catalog.{}) {}", delta::name(column), comparison, constant), {column}};
}

// The values of one column that the partitions held or hold, with neighbours joined. Nothing if any value
// could.
std::optional<std::vector<Span>> spans_of(const std::vector<Withdrawal>& withdrawals, int attnum) {
  std::set<Span> all;
  for (const Withdrawal& withdrawal : withdrawals) {
    for (const analyze::Leaf& leaf : {withdrawal.leaf, withdrawal.successor.value_or(withdrawal.leaf)}) {
      const auto range = std::ranges::find(leaf.ranges, attnum, &analyze::KeyRange::attnum);
      if (range == leaf.ranges.end()) return std::nullopt;
      all.emplace(range->lowest, range->highest);
    }
  }
  std::vector<Span> joined;
  for (const Span& span : all) {
    const bool adjoins =
        !joined.empty() && (span.first <= joined.back().second || span.first - 1 == joined.back().second);
    if (!adjoins) joined.push_back(span);
    joined.back().second = std::max(joined.back().second, span.second);
  }
  return joined;
}

// A key's value can straddle the edge of a partition, as a day does with hourly ones. Its other rows count
// too.
std::optional<Restriction> by_range(const delta::OrderedKey& key, Oid type, const std::vector<Span>& spans) {
  const OfColumn key_of(delta::reference(key.derivation.keys[0]), key, type);
  if (!pg::is_countable(key_of.type())) return std::nullopt;
  const auto [least, greatest] = pg::ordinary_values(type);
  delta::Exprs keys;
  delta::Exprs columns;
  for (const auto& [lowest, highest] : spans) {
    delta::Exprs key_tests;
    delta::Exprs column_tests;
    if (lowest != PG_INT64_MIN) {
      const int64 first = key_of(lowest);
      const auto within = [&](int64 column) { return key_of(column) >= first; };
      const int64 from = within(lowest - 1) ? pg::first_where(least, lowest, within) : lowest;
      if (!key_of.rises_around(lowest) || (from != lowest && !key_of.rises_around(from))) return std::nullopt;
      key_tests.push_back(compared(key.column, ">=", first, key_of.type()));
      if (from > least) column_tests.push_back(compared(key.of, ">=", from, type));
    }
    if (highest != PG_INT64_MAX) {
      const int64 last = key_of(highest);
      const auto beyond = [&](int64 column) { return key_of(column) > last; };
      const int64 until = beyond(highest + 1) ? highest + 1 : pg::first_where(highest, greatest, beyond);
      if (!key_of.rises_around(highest) || (until != highest + 1 && !key_of.rises_around(until)))
        return std::nullopt;
      key_tests.push_back(compared(key.column, "<=", last, key_of.type()));
      if (until < greatest) column_tests.push_back(compared(key.of, "<", until, type));
    }
    keys.push_back(delta::all_of(key_tests));
    columns.push_back(delta::all_of(column_tests));
  }
  return Restriction{{}, [=](const auto&) { return delta::any_of(keys); }, {delta::any_of(columns)}};
}

Restriction by_partition(const Compiled& compiled, Oid source, const std::vector<Withdrawal>& withdrawals) {
  auto refilled = std::make_shared<analyze::Partitions>();
  refilled->branches = compiled.dependencies->partitions.at(source)->branches;
  std::vector<Oid> tables;
  for (const Withdrawal& withdrawal : withdrawals) {
    tables.push_back(withdrawal.leaf.table);
    if (withdrawal.successor && pg::may_have_rows(tables.back()))
      refilled->leaves[tables.back()] = *withdrawal.successor;
  }
  const std::string list = fmt::format("'{{{}}}'::pg_catalog.oid[]", fmt::join(tables, ","));
  Restriction rows{
      {}, [=](const auto& key) { return delta::sql("{} OPERATOR(pg_catalog.=) ANY ({})", key, list); }};
  rows.has_source_rows = !refilled->leaves.empty();
  rows.partitions.emplace(compiled.dependencies->partitions)[source] = std::move(refilled);
  return rows;
}

std::optional<Restriction> rows_from(const Compiled& compiled, size_t index, int number,
                                     const std::vector<Withdrawal>& withdrawals) {
  const delta::Stage& stage = compiled.plan().stages[index];
  if (!stage.rule.traits().has_deltas) return std::nullopt;
  const delta::Query& query = compiled.plan().query;
  const Oid source = compiled.analysis.sources[number].relid;
  for (const delta::OrderedKey& key : ordered_keys(query, stage.body, stage.columns, number)) {
    const auto attnum = static_cast<AttrNumber>(query.columns[key.of].attnum);
    const auto spans = spans_of(withdrawals, attnum);
    auto rows = spans ? by_range(key, PG(get_atttype(source, attnum)), *spans) : std::nullopt;
    if (attnum == delta::kPartitionAttnum) rows = by_partition(compiled, source, withdrawals);
    if (!rows) continue;
    rows->lineage.stages[static_cast<int>(index)] = {key.column};
    return rows;
  }
  return std::nullopt;
}

bool withdraw(const Compiled& compiled, int source, const std::vector<Withdrawal>& withdrawals, Work& work) {
  if (withdrawals.empty()) return true;
  const AsOwner owner(compiled.definition);
  for (size_t stage = 0; stage < compiled.plan().stages.size(); ++stage) {
    if (!compiled.plan().stages[stage].inputs.contains({delta::Input::Source, source})) continue;
    std::optional<Restriction> rows;
    // A key need not be defined for a partition's bounds, as long as it is for its rows.
    pg::succeeds([&] { rows = rows_from(compiled, stage, source, withdrawals); });
    if (!rows) return false;
    work.withdrawn.push_back(*rows);
  }
  return true;
}

// A default partition does not count.
bool can_withdraw_all(const Compiled& compiled, int source) {
  std::vector<Withdrawal> all;
  const capture::SourceId id = compiled.analysis.sources[source];
  const auto partitions = compiled.dependencies->partitions_of(id.relid, id.only);
  for (const auto& entry : partitions ? partitions->leaves : std::map<Oid, analyze::Leaf>{}) {
    if (!entry.second.ranges.empty()) all.push_back({entry.second, std::nullopt});
  }
  Work unused;
  return withdraw(compiled, source, all, unused);
}

std::optional<Edge> find_edge(const analyze::Analysis& analysis, const Restriction& below, int source,
                              const delta::Derivation& derivation) {
  const delta::Query& query = analysis.plan.query;
  const auto key = ordered_key(query, derivation.keys[0], derivation);
  // The search may fail, and a parallel query could not go on.
  if (!key || IsInParallelMode()) return std::nullopt;
  const Oid type =
      PG(get_atttype(analysis.sources[source].relid, static_cast<AttrNumber>(query.columns[key->of].attnum)));
  if (!pg::is_countable(type)) return std::nullopt;
  std::optional<Edge> found;
  pg::succeeds([&] {
    const OfColumn is_past(is_outside(below.predicate(derivation.keys)), *key, type);
    const auto [least, greatest] = pg::ordinary_values(type);
    const int64 first = pg::first_where(least, greatest, [&](int64 value) { return is_past(value) != 0; });
    if (first > least && first < greatest && is_past.rises_around(first)) found = Edge{key->of, type, first};
  });
  return found;
}

bool is_range_partitioned(Oid table) {
  const pg::CatalogRow<FormData_pg_partitioned_table> key(PARTRELID, table);
  return key && key->partstrat == PARTITION_STRATEGY_RANGE;
}

}  // namespace

Edges edges_of(const analyze::Analysis& analysis, const analyze::Condition& threshold) {
  const Restriction below = restriction_to(analysis.plan, threshold);
  Edges found;
  for (const auto& [source, derivation] : below.lineage.sources) {
    if (const auto edge = find_edge(analysis, below, source, derivation)) found[source] = *edge;
  }
  return found;
}

delta::Exprs bounds_at(const analyze::Analysis& analysis, const analyze::Condition& threshold,
                       const char* comparison) {
  const Restriction below = restriction_to(analysis.plan, threshold);
  delta::Exprs tests;
  for (const auto& [source, derivation] : below.lineage.mentions) {
    if (const auto edge = find_edge(analysis, below, source, derivation))
      tests.push_back(compared(edge->column, comparison, edge->value, edge->type));
  }
  return tests;
}

delta::Exprs bounds_at(const Edges& edges, const char* comparison) {
  delta::Exprs tests;
  for (const auto& [source, edge] : edges)
    tests.push_back(compared(edge.column, comparison, edge.value, edge.type));
  return tests;
}

Oid plan_withdrawals(const Compiled& compiled, Work& work) {
  for (const auto& [source, changes] : work.changed_sources) {
    if (withdraw(compiled, source, changes->withdrawals(), work)) continue;
    work.withdrawn.clear();
    return compiled.analysis.sources[source].relid;
  }
  return InvalidOid;
}

void notice_partitions(const Compiled& compiled) {
  const std::string name = pg::relation_name(compiled.definition.table);
  const std::vector<delta::Stage>& stages = compiled.plan().stages;
  bool says_history = compiled.definition.frozen_where.empty() && !compiled.definition.rewrite &&
                      std::ranges::any_of(stages, [](const delta::Stage& stage) {
                        return stage.body->is<delta::Aggregate>();
                      });
  for (const auto& entry : compiled.plan().captured) {
    const capture::SourceId source = compiled.analysis.sources[entry.first];
    if (source.only || !is_range_partitioned(source.relid)) continue;
    if (std::exchange(says_history, false)) {
      pg::notice(fmt::format("when a partition of {} is dropped, its rows will leave {} too",
                             pg::relation_name(source.relid), name),
                 "",
                 "To keep that history, group by time and give a condition such as frozen_where => 'day < "
                 "current_date - 7'.");
    }
    if (std::ranges::none_of(stages, &delta::Stage::is_recomputed) &&
        !can_withdraw_all(compiled, entry.first)) {
      pg::notice(fmt::format("{} will be recomputed when a partition of {} is dropped, detached or truncated",
                             name, pg::relation_name(source.relid)),
                 "",
                 "That is not needed if the query selects or groups by the partition key, or a date_trunc() "
                 "or date_bin() of it.");
    }
  }
}

}  // namespace pg_trickle::refresh
