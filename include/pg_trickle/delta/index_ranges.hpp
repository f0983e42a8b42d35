// A stretch of an order, as ranges of an index.
//
// One comparison of rows finds a stretch only if all of the columns sort one way and none is NULL. Any other
// stretch is cut into ranges, each of which fixes some leading columns and bounds the next. With x ASC and
// id DESC, what follows (3, 7) is "x = 3 AND id < 7" and "x > 3". A range that only some bounds call for
// begins with a test of those, which the server makes once, before it scans.
#pragma once

#include "pg_trickle/delta/sql.hpp"

namespace pg_trickle::delta {

// The conditions of each. No row is in two.
using IndexRanges = std::vector<Exprs>;

struct IndexOrder {
  SortKeys keys;
  ColumnSet nullable;  // those that may be NULL, in a row or a bound

  // The rows whose `columns` come strictly after the bound, or before it. All lists follow the keys.
  [[nodiscard]] IndexRanges beyond(const Query& query, const ColumnList& columns, const ColumnList& bound,
                                   bool forwards) const;
  // With both ends. `low` must not come after `high`.
  [[nodiscard]] IndexRanges between(const Query& query, const ColumnList& columns, const ColumnList& low,
                                    const ColumnList& high) const;
};

Rel rows_in(const IndexRanges& ranges, const Rel& rows);
// Reads no more than `count` rows of each range.
Rel first_rows_in(const IndexRanges& ranges, const Rel& rows, const SortKeys& order, int64_t count = 1);

}  // namespace pg_trickle::delta
