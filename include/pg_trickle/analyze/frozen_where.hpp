// A condition that, once true of a row, stays true.
//
// It is made of AND and OR over tests of the row alone, and over comparisons "value of the row < bound",
// where the bound rises with the clock. All of it is built in, so that nobody can redefine it.
#pragma once

#include "pg_trickle/delta/ir.hpp"
#include "pg_trickle/pg/expression.hpp"

namespace pg_trickle::analyze {

// Whatever reads the clock here needs the table's pinned settings.
class FrozenWhere {
 public:
  // `columns` are the stream table's. Throws unless the condition has that form.
  FrozenWhere(const std::string& text, TupleDesc columns);

  // In a form that means the same under any settings. `names` are those of all of the table's columns.
  [[nodiscard]] std::string text(const std::vector<std::string>& names) const;
  // Of the columns that it uses, counted from 0, in order.
  [[nodiscard]] const std::vector<int>& positions() const { return positions_; }
  [[nodiscard]] bool reads_clock() const { return !bounds_.empty(); }
  // Whether it is just "column < bound".
  [[nodiscard]] bool is_threshold() const;

  // Whether a bound rises between the two times, and none falls. A bound in local time falls when the clocks
  // go back, and "now() - interval '1 month'" does at the end of March.
  [[nodiscard]] bool advances(TimestampTz from, TimestampTz to) const;
  // The same with that time in place of the clock.
  [[nodiscard]] FrozenWhere at(TimestampTz time) const;
  // With the columns that it uses called `keys`. It is never NULL.
  [[nodiscard]] delta::Expr test(const delta::ColumnList& keys) const;

 private:
  void check_clause(Node* clause);

  Node* tree_ = nullptr;
  int width_;
  std::vector<int> positions_;
  std::vector<Node*> bounds_;
};

[[noreturn]] void refuse_frozen_where(const std::string& cause,
                                      int sqlstate = ERRCODE_INVALID_PARAMETER_VALUE);

}  // namespace pg_trickle::analyze
