// What a correlated subquery is made of, and how it is tied to the outer row.
#pragma once

#include "pg_trickle/delta/probe.hpp"

namespace pg_trickle::delta {

// Uncorrelated rows under conditions that use the outer row.
struct Correlated {
  Rel rows;
  Exprs conditions;
  // The columns of `rows` that equal one of the outer row, and those outer columns.
  ColumnList keys;
  ColumnList outer;

  [[nodiscard]] bool only_equalities() const { return keys.size() == conditions.size(); }
};
// Nothing if the correlation lies any deeper.
std::optional<Correlated> as_correlated(const Rel& rel);

// The `count` rows of a group that come first in `order`, among those on one side of a column of the outer
// row.
struct NearestRows {
  Rel rows;
  Exprs conditions;
  ColumnList keys;
  SortKey order;
  ColumnId outer;
  int64_t count;
};
std::optional<NearestRows> nearest_row_search(const Query& query, const Rel& rel);

// The ordered probes that a correlated LIMIT, min or max comes to.
std::vector<Probe> probes_within(const Query& query, const Node& node);
// Whether a correlated Blocking operator reads only a few rows for each outer row.
bool reads_few_rows(const Plan& plan, const Node& node);

// The columns of `left` by which one table of a subquery or an outer join's side finds the rows that it
// matches.
struct Ties {
  ColumnList equal;
  std::optional<ColumnId> range;
};
std::vector<Ties> ties_to(const Node& node, const ColumnSet& left);
// Asks for an index on the table under `rows` that has those columns.
void index_range(Plan& plan, const Rel& rows, const ColumnList& equal, ColumnId range);

}  // namespace pg_trickle::delta
