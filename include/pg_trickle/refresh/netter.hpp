// Weighted rows that cancel out.
#pragma once

#include "pg_trickle/delta/layout.hpp"
#include "pg_trickle/pg/rows.hpp"

namespace pg_trickle::refresh {

inline Datum weight_datum(int64 weight) {
  if (weight == static_cast<int32>(weight)) return Int32GetDatum(static_cast<int32>(weight));
  throw pg::Error(ERRCODE_PROGRAM_LIMIT_EXCEEDED, "more than 2,147,483,647 copies of one row changed");
}

// Sums the weights of identical rows. Its input has a delta's layout, and is sorted by identity.
class Netter {
 public:
  struct Version {
    TupleTableSlot* row;
    int64 weight;
    ItemPointerData stored;  // valid where a removal knows its row
  };
  // Gets the versions of one identity that did not cancel out.
  using Sink = std::function<void(std::span<Version>)>;

  Netter(TupleDesc input, delta::Layout layout, Sink sink)
      : input_(input), layout_(layout), sink_(std::move(sink)) {}
  void add(TupleTableSlot* row);
  void finish();

 private:
  Version& version_of(TupleTableSlot* row);

  TupleDesc input_;
  delta::Layout layout_;
  Sink sink_;
  std::vector<Version> versions_;
  std::vector<TupleTableSlot*> slots_;
};

}  // namespace pg_trickle::refresh
