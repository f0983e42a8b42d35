// Conditions on a stream table's rows.
#pragma once

#include "pg_trickle/delta/ir.hpp"
#include "pg_trickle/pg/expression.hpp"

namespace pg_trickle::analyze {

class Condition {
 public:
  Condition(Node* tree, TupleDesc columns);

  // In a form that means the same under any settings. `renamed` has other names for the columns.
  [[nodiscard]] std::string text(TupleDesc renamed = nullptr) const;
  // Of the columns that it uses, counted from 0, in order.
  [[nodiscard]] const std::vector<int>& positions() const { return positions_; }
  // With those columns called `keys`.
  [[nodiscard]] delta::Expr test(const delta::ColumnList& keys) const;
  // Conditions "column < constant": its rows fail each of the first list, and meet each of the second. A
  // value that rises with a column, such as its date, may stand for it.
  [[nodiscard]] std::array<std::vector<Condition>, 2> thresholds() const;
  // For each OR or IN list that its rows must meet, the alternatives.
  [[nodiscard]] std::vector<std::vector<Condition>> choices() const;
  // Whether it only sets such bounds to that column, and so holds between any two values for which it does.
  [[nodiscard]] bool is_range_of(const std::string& column) const;

 protected:
  Node* tree_;
  TupleDesc columns_;
  std::vector<int> positions_;
};

// One that, once true of a row, stays true. It is made of AND and OR over tests of the row alone, and over
// comparisons "value of the row < bound", where the bound rises with the clock. All of it is built in, so
// that nobody can redefine it. Whatever reads the clock here needs the table's pinned settings.
class FrozenWhere : public Condition {
 public:
  // Throws unless the condition has that form.
  FrozenWhere(const std::string& text, TupleDesc columns);

  [[nodiscard]] bool reads_clock() const { return !bounds_.empty(); }
  // Whether it is just "column < bound".
  [[nodiscard]] bool is_threshold() const;
  // The one test that reads the clock, as of that time, if there is just one and it has that form.
  [[nodiscard]] std::optional<Condition> clock_threshold(TimestampTz time) const;
  // Whether it tests anything but that values of the row lie below bounds, as "status = 'closed'" does.
  [[nodiscard]] bool tests_state() const;
  // Whether a row can meet it without lying below any bound.
  [[nodiscard]] bool holds_by_state() const;
  // Whether it does more with a column than compare it, and so can fail.
  [[nodiscard]] bool computes() const;
  // What is left if no row lies below any bound.
  [[nodiscard]] FrozenWhere without_bounds() const;
  // Throws if it reads text as a type whose input can run a user's code. Earlier releases stored such.
  void refuse_foreign_input() const;

  // Whether a bound rises between the two times, and none falls. A bound in local time falls when the clocks
  // go back, and "now() - interval '1 month'" does at the end of March.
  [[nodiscard]] bool advances(TimestampTz from, TimestampTz to) const;
  // The same with that time in place of the clock.
  [[nodiscard]] FrozenWhere at(TimestampTz time) const;
  // As test(), with a column in place of the clock.
  [[nodiscard]] delta::Expr test_at(const delta::ColumnList& keys, delta::ColumnId time) const;

 private:
  void check_clause(Node* clause);

  std::vector<Node*> bounds_;
};

[[noreturn]] void refuse_frozen_where(const std::string& cause,
                                      int sqlstate = ERRCODE_INVALID_PARAMETER_VALUE);

}  // namespace pg_trickle::analyze
