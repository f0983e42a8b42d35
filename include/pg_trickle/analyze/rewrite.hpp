// Changes to the server's form of a query that give more of it a delta rule.
#pragma once

#include "pg_trickle/analyze/dependencies.hpp"
#include "pg_trickle/pg/functions.hpp"
#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::analyze {

// The body of a function in LANGUAGE sql, for this call. Null unless it is one statement.
Query* parsed_body(const pg::Function& function, FuncExpr* call);
// With the bodies of SQL functions in place of their calls. Adds what those read to `implicit`.
Query* with_functions_inlined(Query* query, Dependencies& implicit);
// With casts from text to times made to fail where they would read the clock, with age() given its
// date, and with a call for each fraction of a percentile. Only for SQL that is printed from the result.
Query* simplified(Query* query);
// Whether the cast has been made so.
bool reads_fixed_time(const CoerceViaIO& cast);
// The word, such as "today", for which a time read from the text would depend on the clock; empty if none.
std::string word_of_clock(std::string_view text);
// Whether it is a built-in sum, average or statistic of floats.
bool is_float_statistic(Oid function);
// With each of them computed from exact moments, so that a delta, a recompute and a check all agree; `query`
// itself if it has none. A window that has an ORDER BY keeps adding in that order.
Query* with_exact_floats(Query* query);
// value::type
Node* converted(Node* value, Oid type);

}  // namespace pg_trickle::analyze
