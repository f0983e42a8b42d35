// Rows, and a store of them that spills to disk rather than grow.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::pg {

// A row's columns, of which none is dropped.
TupleDesc live_columns(Relation table);
// Where a column stands among those, counted from 0.
int live_position(TupleDesc columns, int attnum);
// `columns` renamed s1, s2 and so on, followed by `extra`.
TupleDesc numbered_columns(TupleDesc columns, const std::vector<std::pair<const char*, Oid>>& extra);
TupleTableSlot* make_slot(TupleDesc columns);
// By image: 1.0 is not 1.00, and no type needs an equality operator.
bool same_value(TupleTableSlot* a, int a_column, TupleTableSlot* b, int b_column);
// The value's bytes. They lie in `value` or behind it, and it is replaced by a detoasted copy if need be.
std::string_view image_of(Datum& value, bool by_value, int length);
// These hashes are the same in every process and release.
inline uint64 text_hash(std::string_view text) {
  return hash_bytes_extended(reinterpret_cast<const unsigned char*>(text.data()),
                             static_cast<int>(text.size()), 0);
}
uint64 hash_value(Datum value, bool null, bool by_value, int length);

// Rows that SQL can read as a named relation.
class RowStore : Scope {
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
  // In one column, counted from 0; estimated once, from the first rows.
  double distinct_values(int column);
  [[nodiscard]] int64 size() const { return tuplestore_tuple_count(rows_); }
  [[nodiscard]] Tuplestorestate* get() const { return rows_; }

 private:
  Arena arena_;
  TupleDesc columns_;
  Tuplestorestate* rows_ = nullptr;
  TupleTableSlot* scratch_ = nullptr;
  std::map<int, double> distinct_;
};

int64 row_bytes(TupleTableSlot* row);

}  // namespace pg_trickle::pg
