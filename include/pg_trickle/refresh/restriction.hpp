// A restriction is some of a stage's rows: those whose keys meet a predicate. The rows with one value of a
// key depend only on the input rows that give that value (delta/lineage.hpp), so the predicate can be pushed
// down to earlier stages, to scans and to changes.
#pragma once

#include "pg_trickle/analyze/frozen_where.hpp"
#include "pg_trickle/delta/lineage.hpp"
#include "pg_trickle/refresh/context.hpp"
#include "pg_trickle/refresh/cursor.hpp"

namespace pg_trickle::refresh {

// In an expression that is evaluated on single rows, a value that is given with each.
inline constexpr delta::ColumnId kParameter = PG_INT32_MAX;

struct Restriction {
  delta::Lineage lineage;
  // Gets what the keys are called where it is applied. NULL counts as false.
  std::function<delta::Expr(const delta::ColumnList& keys)> predicate;
  // Where the source rows behind it lie. These only save work: others may lie there too.
  delta::Exprs bounds{};
  std::optional<PartitionLists> partitions{};
  bool has_source_rows = true;

  [[nodiscard]] bool reaches(size_t stage) const { return lineage.stages.contains(static_cast<int>(stage)); }
  // False unless it reaches the stage.
  [[nodiscard]] delta::Expr on_stage(size_t stage) const;
  // The rest are for a source in the lineage. The scan's rows that go to the restriction's:
  [[nodiscard]] delta::Rel on_source(int source, delta::Rel scan) const;
  // Whether a row of change_slot() does. `parameter` is the type of kParameter.
  [[nodiscard]] pg::RowExpression on_changes(const delta::Query& query, int source, TupleDesc changes,
                                             Oid parameter) const;
};

// The stream table's rows that meet the condition.
Restriction restriction_to(const delta::Plan& plan, const analyze::Condition& condition);
inline delta::Expr is_outside(const delta::Expr& rows) { return delta::sql("(({}) IS NOT TRUE)", rows); }
// The rows that meet those of `bounds` that concern them.
delta::Rel within(const delta::Rel& scan, delta::Exprs bounds);

// These need the owner's role and an SPI connection. The delta that makes just those rows of the stage right:
std::unique_ptr<Cursor> open_recompute(const Compiled& compiled, size_t stage, const Restriction& rows,
                                       int options = CURSOR_OPT_NO_SCROLL);

// Keeps a stage's delta away from the rows that it must not decide.
class RestrictedSink final : public DeltaSink {
 public:
  RestrictedSink(const Compiled& compiled, size_t stage, const Restriction& excluded,
                 std::unique_ptr<DeltaSink> next);
  RestrictedSink(std::function<bool(TupleTableSlot*)> is_excluded, std::unique_ptr<DeltaSink> next)
      : is_excluded_(std::move(is_excluded)), next_(std::move(next)) {}
  void take(std::span<Netter::Version> versions) override;
  std::optional<catalog::RowCounts> finish() override;

  std::unique_ptr<Cursor> replacement;  // the delta of the excluded rows, if they have one
  std::function<void()> on_drop;

 private:
  std::function<bool(TupleTableSlot*)> is_excluded_;
  std::unique_ptr<DeltaSink> next_;
};

// For rows whose leading columns are `columns`. `steps` may compute more.
pg::RowExpression on_rows(const delta::Expr& value, TupleDesc rows, const delta::ColumnList& columns,
                          Oid parameter = InvalidOid, const std::vector<delta::Computed>& steps = {});

}  // namespace pg_trickle::refresh
