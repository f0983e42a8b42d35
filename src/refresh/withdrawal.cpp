#include "pg_trickle/refresh/withdrawal.hpp"

#include "pg_trickle/pg/countable.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/refresh/row_test.hpp"

namespace pg_trickle::refresh {
namespace {

using changes::Withdrawal;
using Span = std::pair<int64, int64>;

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

delta::Expr never_null(const delta::Exprs& alternatives) {
  return delta::sql("({}) AND ({}) IS TRUE", delta::any_of(alternatives), delta::any_of(alternatives));
}

// A key's value can straddle the edge of a partition, as a day does with hourly ones. Its other rows count
// too.
std::optional<WithdrawnPart> by_range(const delta::OrderedKey& key, Oid type,
                                      const std::vector<Span>& spans) {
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
  return WithdrawnPart{.rows = never_null(keys), .bounds = {delta::any_of(columns)}};
}

WithdrawnPart by_partition(const Compiled& compiled, Oid source, delta::ColumnId key,
                           const std::vector<Withdrawal>& withdrawals) {
  auto refilled = std::make_shared<analyze::Partitions>();
  refilled->branches = compiled.dependencies->partitions.at(source)->branches;
  std::vector<Oid> tables;
  for (const Withdrawal& withdrawal : withdrawals) {
    tables.push_back(withdrawal.leaf.table);
    if (withdrawal.successor && pg::may_have_rows(tables.back()))
      refilled->leaves[tables.back()] = *withdrawal.successor;
  }
  WithdrawnPart part{.rows = delta::sql("{} OPERATOR(pg_catalog.=) ANY ({})", key,
                                        fmt::format("'{{{}}}'::pg_catalog.oid[]", fmt::join(tables, ","))),
                     .rederive = !refilled->leaves.empty(),
                     .partitions = compiled.dependencies->partitions};
  part.partitions[source] = std::move(refilled);
  return part;
}

std::optional<WithdrawnPart> part_of(const Compiled& compiled, const delta::Stage& stage, int number,
                                     const std::vector<Withdrawal>& withdrawals) {
  if (!stage.rule.traits().has_deltas) return std::nullopt;
  const delta::Query& query = compiled.plan().query;
  const Oid source = compiled.analysis.sources[number].relid;
  for (const delta::OrderedKey& key : ordered_keys(query, stage.body, stage.columns, number)) {
    const int attnum = query.columns[key.of].attnum;
    if (attnum == delta::kPartitionAttnum) return by_partition(compiled, source, key.column, withdrawals);
    const auto spans = spans_of(withdrawals, attnum);
    if (auto part = spans ? by_range(key, PG(get_atttype(source, static_cast<AttrNumber>(attnum))), *spans)
                          : std::nullopt)
      return part;
  }
  return std::nullopt;
}

bool add_parts(const Compiled& compiled, int source, const std::vector<Withdrawal>& withdrawals, Work& work) {
  const AsOwner owner(compiled.definition);
  const std::vector<delta::Stage>& stages = compiled.plan().stages;
  bool complete = true;
  try {
    pg::in_subtransaction([&] {
      for (size_t i = 0; complete && i < stages.size(); ++i) {
        if (!stages[i].inputs.contains({delta::Input::Source, source})) continue;
        const auto part = part_of(compiled, stages[i], source, withdrawals);
        if (part) work.withdrawn[i].push_back(*part);
        complete = part.has_value();
      }
    });
  } catch (const pg::Error& error) {
    // A key need not be defined for a partition's bounds, as long as it is for its rows.
    if (!pg::is_query_error(error)) throw;
    return false;
  }
  return complete;
}

}  // namespace

Oid plan_withdrawals(const Compiled& compiled, Work& work) {
  for (const auto& [source, changes] : work.changed_sources) {
    if (changes->withdrawals().empty() || add_parts(compiled, source, changes->withdrawals(), work)) continue;
    work.withdrawn.clear();
    return compiled.analysis.sources[source].relid;
  }
  return InvalidOid;
}

bool can_withdraw_partitions(const Compiled& compiled, int source) {
  const capture::SourceId id = compiled.analysis.sources[source];
  const auto partitions = compiled.dependencies->partitions_of(id.relid, id.only);
  std::vector<Withdrawal> all;
  for (const auto& entry : partitions ? partitions->leaves : std::map<Oid, analyze::Leaf>{}) {
    if (!entry.second.ranges.empty()) all.push_back({entry.second, std::nullopt});
  }
  Work unused;
  return all.empty() || add_parts(compiled, source, all, unused);
}

}  // namespace pg_trickle::refresh
