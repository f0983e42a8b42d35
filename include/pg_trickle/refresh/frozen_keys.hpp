// Tells by their keys which rows of a plan's stages and sources are frozen, and since when.
#pragma once

#include "pg_trickle/analyze/analyze.hpp"
#include "pg_trickle/analyze/frozen_where.hpp"
#include "pg_trickle/delta/lineage.hpp"

namespace pg_trickle::refresh {

// Stands for the rows that are frozen at `to`, and were not at `from`. None is at time 0.
struct Period {
  TimestampTz from = 0;
  TimestampTz to = 0;
  explicit operator bool() const { return from < to; }
};

// The first value of a source's column whose rows do not lie below a threshold.
struct Edge {
  delta::ColumnId column;
  Oid type;
  int64 value;
};
// By source, for those that have such a column.
using Edges = std::map<int, Edge>;
Edges edges_of(const analyze::Analysis& analysis, const analyze::FrozenWhere& threshold);
// Conditions on source rows: that they lie before the edges, or that they do not.
delta::Exprs before(const Edges& edges);
delta::Exprs not_before(const Edges& edges);

// False if the rows made it fail.
bool succeeds(const std::function<void()>& step);

class FrozenKeys {
 public:
  FrozenKeys(const analyze::Analysis& analysis, analyze::FrozenWhere condition);

  [[nodiscard]] const analyze::FrozenWhere& condition() const { return condition_; }
  // The condition's columns. Null if the stage does not store them, or the source's rows do not tell them.
  [[nodiscard]] const delta::ColumnList* in_stage(size_t stage) const;
  [[nodiscard]] const delta::Derivation* in_source(int source) const;

  [[nodiscard]] delta::Expr frozen(TimestampTz time, const delta::ColumnList& keys) const;
  [[nodiscard]] delta::Expr frozen_in(Period period, const delta::ColumnList& keys) const;
  // Empty unless the clock is compared with one column.
  const Edges& edges(TimestampTz time);
  // Conditions that the period's source rows meet.
  delta::Exprs bounds(Period period);
  bool may_have_rows(Period period);
  // Nothing if the bounds of the source's partitions do not tell.
  std::optional<bool> has_rows_in(Period period, int source, const analyze::Leaf& partition);

 private:
  const analyze::Analysis& analysis_;
  analyze::FrozenWhere condition_;
  delta::Lineage lineage_;
  std::map<TimestampTz, Edges> edges_;
};

// Whether the result's row that a row goes to is frozen at a given time.
class FrozenTest {
 public:
  // The leading columns of `rows` are `columns`. No expression has the numbers from `unused` on.
  FrozenTest(const analyze::FrozenWhere& condition, TupleDesc rows, delta::ColumnList columns,
             delta::ColumnId unused, const delta::Derivation& derivation);
  bool operator()(TupleTableSlot* row, TimestampTz time) const;

 private:
  TupleTableSlot* timed_;
  pg::RowExpression test_;
};

}  // namespace pg_trickle::refresh
