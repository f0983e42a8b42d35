// The partitions of a table, from the catalogs. Reading them takes no locks.
#pragma once

#include "pg_trickle/delta/ir.hpp"
#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::analyze {

// The values that a partition can hold in one column, of a type that pg::is_countable(). Both ends are
// included, and an open one is the least or greatest int64.
struct KeyRange {
  int attnum;  // in the root
  int64 lowest;
  int64 highest;
};

struct Leaf {
  Oid table;
  Oid file;
  std::vector<KeyRange> ranges;
};

// Without those that are being detached, whatever the snapshot.
struct Partitions {
  std::map<Oid, Leaf> leaves;
  std::set<Oid> branches;  // the partitioned tables, root included
  int64 digest = 0;

  [[nodiscard]] bool contains(Oid table) const { return leaves.contains(table) || branches.contains(table); }
};

std::shared_ptr<const Partitions> read_partitions(Oid root);
// For the current user. Nothing for hash partitions, which do not come and go.
std::optional<delta::Partitioning> describe_partitioning(Oid root);

}  // namespace pg_trickle::analyze
