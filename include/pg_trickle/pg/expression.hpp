// Scalar expressions over named columns, outside any statement.
#pragma once

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::pg {

// What each name in an expression stands for.
using Bindings = std::map<std::string, Node*>;

// The column of a row at `position`, counted from 0.
Node* column_of(TupleDesc row, int position);
Bindings columns_by_name(TupleDesc row);
// The value that a RowExpression is given beside its row.
Node* parameter_of(Oid type);
Node* parse_expression(const std::string& text, const Bindings& names);
// For deparse_expression(): one relation, with columns of these names.
List* deparse_context(const std::vector<std::string>& names);
// Of an expression without columns.
Const* evaluate(Node* expression);

// It lives in the memory context in which it was made, and needs no destructor.
class RowExpression {
 public:
  explicit RowExpression(Node* expression);
  // The result lasts until the next call.
  std::optional<Datum> value(TupleTableSlot* row, Datum parameter = 0) const;
  bool holds(TupleTableSlot* row, Datum parameter = 0) const {
    return DatumGetBool(value(row, parameter).value_or(0));
  }
  [[nodiscard]] Oid type() const { return type_; }

 private:
  Oid type_;
  ExprState* state_;
  ExprContext* context_;
};

}  // namespace pg_trickle::pg
