// The relations that a reader would lock if an IMMEDIATE table were a view, in the order that it would.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::immediate {

// From columns of the table that is read to columns of a relation under it. A row of that relation matters
// only to the table's rows that have its values in them, so a condition on them holds for both.
using ColumnMap = std::map<AttrNumber, AttrNumber>;

struct Use {
  Oid relation;
  bool with_children;
  ColumnMap columns;
  auto operator<=>(const Use&) const = default;
};

// A view, or an IMMEDIATE table.
bool stands_for_query(Oid relation);
// What the query of such a relation names itself. `columns` lead to the relation, which must be locked.
std::vector<Use> uses_of(Oid relation, const ColumnMap& columns = {});
// The same at any depth, and with the tables of inlined functions. They are locked, but not their children.
std::shared_ptr<const std::vector<Use>> lock_uses(Oid table);

// Whether there is one at any depth.
bool has_partitioned_source(Oid table);

// Locks and lists the uses and their children, but for the partitions that a scan's safe `conditions`
// exclude.
std::vector<Oid> lock_sources(Oid table, const List* conditions);
// A copy of a condition with other columns, or null if it has one that is not in the map.
Node* with_columns(Node* condition, const ColumnMap& columns);

}  // namespace pg_trickle::immediate
