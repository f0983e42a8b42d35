// The stored state that lets each aggregate call follow a weighted change without its group being read again.
#pragma once

#include "pg_trickle/delta/sql.hpp"

namespace pg_trickle::delta {

// One stored column.
struct Accumulator {
  ColumnId column;
  ColumnId old;  // what the statement calls its stored value
  Expr whole;    // over all of a group's rows
  // Aggregates over the group's changes. The rest can use these and the old values.
  std::vector<AggregateCall> changes{};
  Expr merged{};
  Expr doubt{};  // true when `merged` cannot be trusted
  // Of an extreme: the order of which it is the first value.
  std::optional<SortKey> first_of{};
};

struct Accumulators {
  ColumnId weight;               // of a changed row
  ColumnId removals;             // whether the group's changes include any
  std::vector<Accumulator> all;  // the first counts the group's rows
};

// The variance or deviation that `function` names, by the server's own steps, so that every digit is the
// same.
Expr exact_variance(const std::string& function, const Expr& rows, const Expr& sum, const Expr& squares);
// The state of a call over floats, for rows of that weight, and its result from such a state.
Expr moments_of(const AggregateCall& call, const Expr& weight);
Expr statistic_of(const Query& query, const AggregateCall& call, const Expr& moments);
// The same two for a call that combines states. Rows of negative weight are left out.
Expr state_of(const AggregateCall& call, const Expr& weight);
Expr result_of_state(const Query& query, const AggregateCall& call, const Expr& state);
Type state_type();

bool can_accumulate(const AggregateCall& call);
// Adds their columns to the query.
Accumulators choose_accumulators(Query& query, const Aggregate& aggregate);

}  // namespace pg_trickle::delta
