#include "pg_trickle/refresh/row_test.hpp"

#include "pg_trickle/pg/countable.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::refresh {
namespace {

TupleTableSlot* slot_of_one(Oid type) {
  TupleDesc description = PG(CreateTemplateTupleDesc(1));
  PG(TupleDescInitEntry(description, 1, "value", type, -1, 0));
  return PG(MakeSingleTupleTableSlot(description, &TTSOpsVirtual));
}

}  // namespace

pg::RowExpression on_rows(const delta::Expr& value, TupleDesc rows, const delta::ColumnList& columns,
                          const std::vector<delta::Computed>& steps) {
  pg::Bindings names;
  for (int i = 0; i < std::ssize(columns); ++i) names[delta::name(columns[i])] = pg::column_of(rows, i);
  for (const delta::Computed& step : steps)
    names[delta::name(step.column)] = pg::parse_expression(step.value.sql, names);
  return pg::RowExpression(pg::parse_expression(value.sql, names));
}

OfColumn::OfColumn(const delta::Expr& value, const delta::OrderedKey& key, Oid column_type)
    : row_(slot_of_one(column_type)),
      expression_(on_rows(value, row_->tts_tupleDescriptor, {key.of}, key.derivation.steps)) {}

int64 OfColumn::operator()(int64 column) const {
  ExecClearTuple(row_);
  row_->tts_values[0] = Int64GetDatum(column);
  row_->tts_isnull[0] = false;
  if (const auto result = expression_.value(ExecStoreVirtualTuple(row_)))
    return pg::number_of(*result, type());
  throw pg::Error(ERRCODE_NULL_VALUE_NOT_ALLOWED, "a key is null for a value that is not");
}

// Clocks change at a whole minute. They go back by less than three hours, or until 1996 by less than two
// days.
bool OfColumn::rises_around(int64 column) const {
  const Oid type = TupleDescAttr(row_->tts_tupleDescriptor, 0)->atttypid;
  if (type != TIMESTAMPOID && type != TIMESTAMPTZOID) return true;
  constexpr int64 kYear1996 = -1461 * USECS_PER_DAY;
  const int64 reach = column < kYear1996 ? 2 * USECS_PER_DAY : 3 * USECS_PER_HOUR;
  for (int64 minute = column - column % USECS_PER_MINUTE - reach; minute <= column + reach;
       minute += USECS_PER_MINUTE) {
    if ((*this)(minute) < (*this)(minute - 1)) return false;
  }
  return true;
}

delta::Expr compared(delta::ColumnId column, const char* comparison, int64 number, Oid type) {
  const pg::LocalSettings settings;
  pg::print_exactly(settings);
  const char* constant = PG(deparse_expression(
      pg::node(makeConst(type, -1, InvalidOid, get_typlen(type), Int64GetDatum(number), false, true)), NIL,
      false, false));
  return {fmt::format("{} OPERATOR(pg_catalog.{}) {}", delta::name(column), comparison, constant), {column}};
}

}  // namespace pg_trickle::refresh
