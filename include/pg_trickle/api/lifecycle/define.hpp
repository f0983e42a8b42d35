// Creating and redefining stream tables, as the calling user.
#pragma once

#include "pg_trickle/refresh/compiled.hpp"
#include "pg_trickle/refresh/refresh.hpp"

namespace pg_trickle::api {

// Refuses properties that do not go together.
void check_properties(const catalog::Definition& definition);
// A plain table with the query's columns.
Oid create_table(RangeVar* name, Query* query);
// Makes the table and stores its definition; activate() must follow.
void create(RangeVar* name, Query* query, catalog::Definition& definition);
// The same for a table that exists, and has the query's columns.
void define(catalog::Definition& definition, Query* query);
// Stores the query with the session's settings, in place of any other.
void store_new_query(catalog::Definition& definition, Query* query);
// Without one, publishing the table would make its refreshes fail.
void ensure_replica_identity(Oid table);
// The quoted name of a publication that would take in a new table of the schema; empty if there is none.
std::string publication_of_new_tables(Oid schema);
// Checks the plan, tells the user what to expect of it, and with `fill` refreshes the table.
void activate(const catalog::Definition& definition, bool fill, bool converting = false);
// Moves the stream table from `old` to `wanted`, and to `query` if that is not null.
void redefine(const catalog::Definition& old, catalog::Definition wanted, Query* query, bool fill);
// What refresh_stream_table() and repair_stream_table() do on this node. They check no privilege to refresh.
void refresh_now(Oid table, const refresh::Request& request = {});
void repair(Oid table);
// A copy of the query of a view or materialized view, as if just parsed. Parsing its text again could run the
// owner's code, in a domain's check.
Query* stored_query(Oid view);

// pg_dump leaves such a table its write guard. A schema tool knows nothing of triggers, and leaves its row
// index.
bool awaits_definition(Oid table);
// That, or one that has outlived its query for the sake of its frozen rows.
bool can_be_adopted(Oid table);
// Whether it still can once it is locked. Throws unless the caller owns such a table.
bool lock_for_adopting(Oid table);
std::set<Oid> tables_awaiting_definition();

}  // namespace pg_trickle::api
