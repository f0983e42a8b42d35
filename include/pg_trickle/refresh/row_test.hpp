// Evaluates the IR's expressions on single rows, as the current user.
#pragma once

#include "pg_trickle/delta/lineage.hpp"
#include "pg_trickle/pg/expression.hpp"

namespace pg_trickle::refresh {

// For rows whose leading columns are `columns`. `steps` may compute more.
pg::RowExpression on_rows(const delta::Expr& value, TupleDesc rows, const delta::ColumnList& columns,
                          const std::vector<delta::Computed>& steps = {});

// An expression of an OrderedKey, as a function of the source's column. Both must be countable.
class OfColumn {
 public:
  OfColumn(const delta::Expr& value, const delta::OrderedKey& key, Oid column_type);
  [[nodiscard]] Oid type() const { return expression_.type(); }
  // A boolean counts as 0 or 1.
  int64 operator()(int64 column) const;
  // False if a change of the clocks near that value makes it fall.
  [[nodiscard]] bool rises_around(int64 column) const;

 private:
  TupleTableSlot* row_;
  pg::RowExpression expression_;
};

// "column <comparison> number", for a column of a countable type.
delta::Expr compared(delta::ColumnId column, const char* comparison, int64 number, Oid type);

}  // namespace pg_trickle::refresh
