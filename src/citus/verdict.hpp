// How a query over Citus's tables can be kept.
#pragma once

#include "pg_trickle/catalog/definition.hpp"

namespace pg_trickle::citus {

struct Verdict {
  enum Kind { Unconcerned, Distributed, Partial, Recomputed } kind;
  // Why it is not Distributed, to follow "because".
  std::string obstacle{};
  // A source to be co-located with, and the column to be distributed by.
  Oid anchor = InvalidOid;
  std::string column{};
  // What the shards are to keep.
  Query* query = nullptr;
};

// For the current user.
Verdict judge(Query* query, const catalog::Definition& wanted);
// As a Description has it.
std::string printed_for_nodes(Query* query);

}  // namespace pg_trickle::citus
