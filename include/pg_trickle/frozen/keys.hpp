// Tells by their keys which rows of a stream table are frozen, and since when.
#pragma once

#include "pg_trickle/refresh/ranges.hpp"

namespace pg_trickle::frozen {

using refresh::Compiled;
using refresh::Restriction;

// Stands for the rows that are frozen at `to`, and were not at `from`. None is at time 0.
struct Period {
  TimestampTz from = 0;
  TimestampTz to = 0;
  explicit operator bool() const { return from < to; }
  bool operator==(const Period&) const = default;
};
using Periods = std::vector<Period>;
inline Period up_to(TimestampTz time) { return {0, time}; }

// These are for the owner.
analyze::FrozenWhere condition_of(const catalog::Definition& definition);
// The positions of the columns that tell the query's rows apart, if any do.
std::optional<std::vector<int>> result_key(const Compiled& compiled);

// For the owner. Sources are numbered as in its plan, which looks into the query, as that of mode FULL does
// not.
class Keys : pg::Scope {
  std::optional<analyze::Analysis> opened_;  // for mode FULL

 public:
  explicit Keys(Compiled& compiled);

  Compiled& compiled;
  const analyze::Analysis& analysis;
  const delta::Plan& plan = analysis.plan;
  const size_t last = plan.stages.size() - 1;
  const analyze::FrozenWhere condition;
  // Of the condition's columns.
  const delta::Lineage lineage;
  const std::optional<std::vector<int>> result_key;

  [[nodiscard]] int compiled_number(int source) const;
  // What the source's changes carry.
  [[nodiscard]] const capture::Columns& captured(int source) const {
    return compiled.plan().captured.at(compiled_number(source));
  }
  // Whether the source's rows tell by themselves which keys they go to.
  [[nodiscard]] bool is_in(int source) const { return lineage.sources.contains(source); }
  // A node of any stage, or null.
  const delta::Node* find(const std::function<bool(const delta::Node*)>& test) const;
  // Whether each row of the result comes from one row of each source, and not from a group.
  [[nodiscard]] bool is_row_wise() const;
  // These are positions. The result's key, or failing that, the condition's columns:
  [[nodiscard]] std::vector<int> identity() const { return result_key.value_or(condition.positions()); }
  // Those by which a frozen row is known: without a key, all.
  [[nodiscard]] std::vector<int> row_key() const;
  [[nodiscard]] std::vector<int> all() const;
  // The columns at those positions, but for any without an equality.
  [[nodiscard]] delta::ColumnList comparable(const std::vector<int>& positions) const;
  // Whether a row can cease to meet the condition in the sources, and keep its identity.
  [[nodiscard]] bool can_reopen() const;

  // Whether a row of the source's change_slot() meets that form of the condition, at the time given with it.
  [[nodiscard]] pg::RowExpression test_changes(int source, const analyze::FrozenWhere& form,
                                               const TupleTableSlot* changes) const;
  [[nodiscard]] Restriction frozen_in(const Periods& periods) const;
  // The same with bounds, which take a search to find.
  Restriction bounded(Period period);
  bool may_have_rows(Period period);
  // Nothing if the bounds of the source's partitions do not tell.
  std::optional<bool> has_rows_in(Period period, int source, const analyze::Leaf& partition);

 private:
  // Empty unless the clock is compared with one column.
  const refresh::Edges& edges(TimestampTz time);

  std::map<TimestampTz, refresh::Edges> edges_;
};

}  // namespace pg_trickle::frozen
