// Follows columns of a result down to the rows that they come from.
//
// A column is a *key* of a tree if the rows with one value of it depend only on the input rows that give that
// value. It passes through filters, projections and unions, into one side of a join, and through a Blocking
// operator only as one of its group keys: the rank of one day's row among all days depends on every day.
#pragma once

#include "pg_trickle/delta/plan.hpp"

namespace pg_trickle::delta {

// How keys follow from one row of an input.
struct Derivation {
  ColumnList keys;
  std::vector<Computed> steps{};  // each may use those before it
  // The input's columns that it takes.
  [[nodiscard]] ColumnSet needs() const;
  bool operator==(const Derivation&) const = default;
};

// Where some of the stream table's columns can be told. An input is left out unless every use of it leads to
// those columns in the same way.
struct Lineage {
  std::map<int, ColumnList> stages;  // those that store them
  std::map<int, Derivation> sources;
  // Each time that the query names a source counts by itself here. A column belongs to only one of those.
  std::vector<std::pair<int, Derivation>> mentions;
};
Lineage trace_keys(const Plan& plan, const ColumnList& outputs);
// What keeps the output from being a key of the whole query, as a sentence's end; empty if nothing does.
std::string why_not_key(const Plan& plan, ColumnId output);

// A key that never falls as one column of a source rises, except where it is a local time and the clocks
// change.
struct OrderedKey {
  ColumnId column;
  ColumnId of;
  Derivation derivation;
};
std::optional<OrderedKey> ordered_key(const Query& query, ColumnId column, const Derivation& derivation);
// Those among `columns` of the tree, that every scan of the source leads to, as both halves of an outer join
// do.
std::vector<OrderedKey> ordered_keys(const Query& query, const Rel& rel, const ColumnList& columns,
                                     int source);

// Gives the stage an index on the key by which it loses a partition.
void index_partition_keys(const Query& query, Stage& stage);

// Whether deltas read the source's tables as a matter of course.
bool deltas_scan(const Plan& plan, int source);

}  // namespace pg_trickle::delta
