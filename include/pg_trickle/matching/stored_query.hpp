// The queries of the stream tables that may answer others, ready for matching. They are cached, and loaded
// without a lock.
#pragma once

#include "pg_trickle/matching/level.hpp"
#include "pg_trickle/pg/cache.hpp"

namespace pg_trickle::matching {

// A level whose rows the table holds.
struct Form {
  Oid table;
  Level level;
  std::vector<AttrNumber> columns;  // the table's for each of the level's outputs, or 0
  std::string zone;                 // the table's TimeZone
};

// Columns of tables.
using ColumnSet = std::set<std::pair<Oid, AttrNumber>>;

struct StoredQuery {
  Oid table = InvalidOid;
  // The query, and then each subquery from which the one before only selects.
  std::vector<Form> forms;
  std::set<Oid> sources;
  ColumnSet tested;            // by its conditions
  std::set<uint32> constants;  // their hashes
  std::vector<Oid> views;      // those of its definition
  // Changes whenever the table, its indexes or its query may have.
  int version = 0;
  pg::Watch watch;
  std::shared_ptr<MemoryContextData> memory;
};

// Null unless the table has the rewrite property.
std::shared_ptr<const StoredQuery> stored_query_of(Oid table);
// A view's, with the views that it reads expanded, and without policies. Null if one of them has been
// dropped.
Query* expanded_query(Oid view, pg::Watch& watch);
// The tables at or below a level.
std::set<Oid> tables_in(Query* level);
// Adds those that the level's ON, WHERE and policies name. False if they name any other, as of a subquery.
bool add_tested_columns(Query* level, ColumnSet& columns);

}  // namespace pg_trickle::matching
