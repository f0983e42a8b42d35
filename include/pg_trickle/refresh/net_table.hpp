// Sums the weights of identical rows in memory, in any order.
#pragma once

#include "pg_trickle/pg/rows.hpp"

namespace pg_trickle::refresh {

class NetTable {
 public:
  struct Row {
    uint64 hash;
    int64 weight;
    Datum* values;
    bool* nulls;
  };

  explicit NetTable(TupleDesc columns) : columns_(columns) {}

  // Takes the leading columns of `row`.
  void add(TupleTableSlot* row, int64 weight);
  [[nodiscard]] size_t bytes() const { return bytes_; }
  // Visits the rows that did not cancel out, in the order that they first came, and empties the table.
  void drain(const std::function<void(const Row&)>& visit);

 private:
  [[nodiscard]] uint64 hash_of(TupleTableSlot* row) const;
  [[nodiscard]] bool is_same(const Row& kept, TupleTableSlot* row) const;
  Row copy(TupleTableSlot* row, uint64 hash);
  void grow();

  TupleDesc columns_;
  pg::Arena arena_;
  std::vector<Row> rows_;
  std::vector<uint32> buckets_;  // open addressing; a position in rows_ plus one, or 0
  size_t bytes_ = 0;
};

}  // namespace pg_trickle::refresh
