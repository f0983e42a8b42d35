// Weighted rows on their way through a refresh. All of it spills to disk rather than grow.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::refresh {

// A row's columns, of which none is dropped.
TupleDesc live_columns(Relation table);
// `columns` renamed s1, s2 and so on, followed by `extra`.
TupleDesc numbered_columns(TupleDesc columns, const std::vector<std::pair<const char*, Oid>>& extra);
TupleTableSlot* make_slot(TupleDesc columns);
// By image: 1.0 is not 1.00, and no type needs an equality operator.
bool same_value(TupleTableSlot* a, int a_column, TupleTableSlot* b, int b_column);
uint64 hash_value(Datum value, bool null, bool by_value, int length);

inline Datum weight_datum(int64 weight) {
  if (weight == static_cast<int32>(weight)) return Int32GetDatum(static_cast<int32>(weight));
  throw pg::Error(ERRCODE_PROGRAM_LIMIT_EXCEEDED, "more than 2,147,483,647 copies of one row changed");
}

// Rows that SQL can read as a named relation.
class RowStore : pg::Scope {
 public:
  explicit RowStore(TupleDesc columns);
  ~RowStore();

  // The leading columns of `row`, then `extra`.
  void add(TupleTableSlot* row, std::initializer_list<std::optional<Datum>> extra);
  // Empties the store.
  void drain(const std::function<void(TupleTableSlot*)>& visit);
  // Makes it visible to this SPI connection, with its true row count, and with only `leading` columns if
  // given.
  void publish(const std::string& name, TupleDesc leading = nullptr);
  [[nodiscard]] int64 size() const { return tuplestore_tuple_count(rows_); }
  [[nodiscard]] Tuplestorestate* get() const { return rows_; }

 private:
  pg::Arena arena_;
  TupleDesc columns_;
  Tuplestorestate* rows_ = nullptr;
  TupleTableSlot* scratch_ = nullptr;
};

// Sums the weights of identical rows. Its input has the columns that delta/stage_sql.hpp describes, in that
// order.
class Netter {
 public:
  struct Version {
    TupleTableSlot* row;
    int64 weight;
    ItemPointerData stored;  // valid where a removal knows its row
  };
  // Gets the versions of one identity that did not cancel out.
  using Sink = std::function<void(std::span<Version>)>;

  Netter(TupleDesc input, int columns, Sink sink)
      : input_(input), columns_(columns), sink_(std::move(sink)) {}
  void add(TupleTableSlot* row);
  void finish();

 private:
  Version& version_of(TupleTableSlot* row);

  TupleDesc input_;
  int columns_;
  Sink sink_;
  std::vector<Version> versions_;
  std::vector<TupleTableSlot*> slots_;
};

}  // namespace pg_trickle::refresh
