// Whether a query can be run on each shard of its sources by itself.
//
// Some sources are divided into shards by the value of one column, all in the same way. Every shard has the
// whole of the others.
#pragma once

#include "pg_trickle/delta/ir.hpp"

namespace pg_trickle::delta {

struct Locality {
  // Why the shards' results, put together, need not be the query's. Empty if they are.
  std::string obstacle{};
  // The position of an output that always has the value by which its row's shard was chosen.
  std::optional<int> key{};
};

// `divided_by` has the attribute number of that column for each divided source.
Locality locality(const Query& query, const Rel& root, const std::map<int, int>& divided_by);

}  // namespace pg_trickle::delta
