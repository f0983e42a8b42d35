// Turns the values that a query takes from outside its tables into keys.
//
//   SELECT status, count(*) FROM tickets WHERE assignee = $1 GROUP BY status ORDER BY 2 LIMIT $2
//
// is split into a query that a stream table can hold, and a reader of its rows:
//
//   SELECT assignee, status, count(*) FROM tickets GROUP BY assignee, status
//   SELECT status, count FROM rows WHERE assignee = $1 ORDER BY 2 LIMIT $2
//
// accelerate() stores the first. Matching splits each reader's query in the same way, so the two meet.
#pragma once

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::lifting {

struct Keyed {
  // Null if the level cannot be split. It is for comparing and printing, and must not be planned.
  Query* query = nullptr;
  // Why it cannot: an outside value that is still needed, or null for another cause.
  Node* obstacle = nullptr;
  // Columns of `query`, counted from 1: those that the reader equates with a value, those in its other
  // conditions, and those by which it sorts.
  std::vector<AttrNumber> keys{};
  std::vector<AttrNumber> compared{};
  std::vector<AttrNumber> order{};

  // The rest is for reading().
  Query* reader = nullptr;
  List* conditions = NIL;
  List* security_conditions = NIL;
  bool gives_one_row = false;
  std::vector<Var*> outer_columns{};
};

// Splits one level of a query, and leaves `level` as it was. Its views and policies must be expanded, no
// column may be named through a join or a grouping entry, and it must have no volatile function. The outside
// values are parameters, columns of outer levels, the user's name, settings, and stable functions without
// columns. With `stored`, a table's query, so are the constants in conditions that it lacks.
Keyed keyed(Query* level, Query* stored = nullptr);

// Null unless its FROM has one subquery and nothing else.
Query* only_subquery(const Query* level);
// Whether it neither filters, groups nor computes anything.
bool only_picks_columns(Query* level);

// For a level that cannot be split because of grouping sets, or of a condition such as an IN list or a range
// of days: the groups from which its own can be added up, with the tested columns among their keys. Null for
// any other level.
Query* finest_groups(Query* level);

// A query that gives what the level gave. `rows` must select the columns of `keyed.query` from one table, and
// do nothing else. What came from policies and security barriers becomes security conditions of that scan.
Query* reading(const Keyed& keyed, Query* rows);

}  // namespace pg_trickle::lifting
