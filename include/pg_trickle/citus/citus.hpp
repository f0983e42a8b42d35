// What the rest of pg_trickle calls for Citus. Each function does nothing where that is not installed.
//
// A *distributed stream table* is a Citus table, each of whose shards is an ordinary stream table over the
// shards beside it. The table itself is none: no node refreshes it, or lays an overlay over it.
#pragma once

#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/pg/result_set.hpp"

namespace pg_trickle::citus {

// Call from _PG_init while preloading, after our other hooks are in place.
void install();

// Of a distributed stream table. It has no properties view, and only on the coordinator a query view.
std::optional<catalog::Definition> find_distributed(Oid table);

// A dump carries its trigger and its views, but not that they are parts of the table. Restoring takes a
// superuser.
void reclaim_parts(Oid table);
// Whether it was one where it was dumped, and has been restored without its query or without Citus.
bool has_lost_query(Oid table);
// Makes such a table a plain one.
void forget_description(Oid table);

// These return false, and change nothing, unless the table is distributed or can be.
bool create(RangeVar* name, Query* query, const catalog::Definition& wanted, bool fill);
bool redefine(const catalog::Definition& old, const catalog::Definition& wanted, Query* query, bool fill);
bool repair(Oid table);
// For any other table, it refreshes the distributed ones upstream.
bool refresh(Oid table);

// The query that a table on the coordinator is to have in place of `query`: one over a distributed table of
// partial aggregates, which this makes, or else the same. Call settle_partials() once it is stored.
Query* through_partials(Oid schema, const std::string& name, Query* query, const catalog::Definition& wanted);
// Ties the partial aggregates that the table reads to it, gives them its schedule and owner, and drops those
// that it no longer reads.
void settle_partials(Oid table);
bool combines_partials(const catalog::Definition& definition);
// The query view, or for such a table a view of the query that the user gave.
Oid view_of_given_query(const catalog::Definition& definition);

// For a stream table whose views have just been dropped: whether Citus did that, and is going to make them
// again.
bool will_restore_definition(Oid table);

// These refuse what cannot be done with Citus's tables. `query` is null if the table keeps the one it has.
void check_rewrite(const catalog::Definition& wanted, Query* query);
void check_conversion(Oid view);

// Adds to a function's result its rows for distributed stream tables, put together from their shards'.
enum class Listing { Status, Statistics, Sizes, Bills, Reads, Definitions };
void add_rows(FunctionCallInfo fcinfo, Listing listing);
// These return false unless the table is distributed.
bool give_history(FunctionCallInfo fcinfo, Oid table, int64 limit);
bool give_explanation(FunctionCallInfo fcinfo, Oid table);
bool give_verification(FunctionCallInfo fcinfo, Oid table);
// How a table on the coordinator is kept. Empty if Citus has none of its sources.
std::string explain_distribution(const catalog::Definition& definition);
// How the shards would keep a new table with this query. Empty if they would not.
std::string explain_shards(Query* query);

struct NodeFinding {
  std::string severity;
  std::string detail;
};
// By the name of the check: what is not OK on the nodes that have shards of stream tables. If there are such
// nodes, "nodes" tells whether they all answer.
std::map<std::string, NodeFinding> check_nodes();

}  // namespace pg_trickle::citus
