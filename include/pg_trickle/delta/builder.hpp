// Builds the statement that says how a stage's table must change.
//
// Its rows have the stage's Layout. They are sorted by identity, and within one the additions come first.
// They are not netted.
#pragma once

#include "pg_trickle/delta/plan.hpp"

namespace pg_trickle::delta {

// Begins the name of each WITH query whose rows have distinct keys, as far as the planner is concerned.
inline constexpr std::string_view kChangedRowsPrefix = "pg_trickle_changed_";

// The inputs that have a delta.
using Changed = std::set<Input>;

// What a statement may be fitted to. It must be kept apart from those for other circumstances.
struct Circumstances {
  std::map<Input, int> magnitudes{};  // of the deltas: the least power of 8 that exceeds their rows
  bool follows_all_rows = false;      // no stored row is frozen
};

// What a rule's earlier statements found out, on which the SQL of its delta depends.
using Variant = std::set<int>;

class Builder {
 public:
  Builder(const Plan& plan, const Stage& stage, const Changed& changed);

  const Plan& plan;
  const Stage& stage;
  const Changed& changed;
  Circumstances circumstances;

  // Numbers for columns that only this statement has.
  ColumnId fresh() { return next_column_++; }
  ColumnList fresh(size_t count);
  // Whether rows that GROUP BY takes for one are identical in those columns of the query.
  [[nodiscard]] bool can_net(const ColumnList& columns) const;
  // One row for each value of those, with the sum of its weights unless that is 0.
  Rel netted(const Rel& rows, const ColumnList& columns, ColumnId weight);
  // Those columns of `rows`, each value once if grouping loses nothing, so that it is looked up once.
  [[nodiscard]] Rel without_repeats(const Rel& rows, const ColumnList& columns) const;
  // Extends `rows` by a column.
  ColumnId compute(Rel& rows, Expr value);
  // The one value of `item` over `rows`, as a subquery.
  [[nodiscard]] Expr scalar(const Rel& rows, const Expr& item) const;

  // Makes a WITH query of those columns of `rows`, which is evaluated once.
  Named with(const std::string& prefix, const Rel& rows, const ColumnList& columns);
  // The stage's table, with its columns called as given.
  Stored stored(const ColumnList& columns);
  // What `columns` of the stage are called in those.
  [[nodiscard]] ColumnList in_stored(const Stored& rows, const ColumnList& columns) const;

  // The stored rows of the group whose keys are `sought`.
  [[nodiscard]] Rel stored_group(const Stored& rows, const ColumnList& sought) const;

  // `values` stand for the stage's columns.
  void add(const Rel& rows, const ColumnList& values, const Expr& weight = {"1"});
  // `rows` has the columns of `stored`.
  void remove(const Rel& rows, const Stored& stored);

  // In place of a delta: just these items of `rows`.
  [[nodiscard]] std::string query(const Rel& rows, const Exprs& items) const;
  [[nodiscard]] std::string unsorted() const;
  [[nodiscard]] std::string sorted() const;

 private:
  [[nodiscard]] Strings identity() const;
  [[nodiscard]] std::string with_clause() const;
  [[nodiscard]] std::string print(const Rel& rows, const Strings& items, int indent) const;

  ColumnId next_column_;
  Strings with_;
  Strings selects_;
};

// The same rows under other names.
inline Rel renamed(const Named& rows, ColumnList columns) {
  return make(Named{rows.name, std::move(columns)});
}
// The left rows for which the right has a row that meets the conditions, or for which it has none.
Rel semi_join(const Rel& left, const Rel& right, const Exprs& conditions = {});
Rel anti_join(const Rel& left, const Rel& right, const Exprs& conditions = {});
// Keeps the planner from merging the rows into the query above, so that correlated ones are looked up for
// each outer row, whatever it takes their number to be.
Rel fence(const Rel& rows);

Rel first_rows(const Rel& rows, const SortKeys& order, const Expr& count = {"1"});
// For each left row, the right rows that its columns select.
inline Rel for_each_row(const Rel& left, const Rel& right) { return make(Join{}, {left, fence(right)}); }

// Runs the statements that a rule needs before the one that gives its delta. Each leaves its rows as a Named
// relation. `label` tells the rule's statements apart, so that their SQL is written only once.
class Steps {
 public:
  virtual ~Steps() = default;

  // The rows' last column must be an integer. Returns its distinct values.
  virtual Variant bind(const std::string& name, const std::function<std::string(Builder&)>& query) = 0;
  // Nets a delta into `name`, with its weight after the stage's columns, and appends it to `total`. Returns
  // its size.
  virtual int64_t advance(const std::string& label, const std::string& name, const std::string& total,
                          const std::function<void(Builder&)>& write) = 0;
  // An estimate.
  [[nodiscard]] virtual int64_t stored_rows() const = 0;
};

}  // namespace pg_trickle::delta
