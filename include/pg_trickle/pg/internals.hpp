// What the server offers no way to do, so that we change its private state. docs/architecture.md lists each
// with the test that would show it broken by a new major version.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::pg {

// A materialized view keeps its rows. Other roles keep no privilege to write.
void turn_into_table(Oid view);

// For a view in the store, and a query with as many columns, of any types. It takes one lock, where dropping
// and creating the definition's views takes a dozen, and a migration holds those of all its readers at once.
void replace_view_query(Oid view, Query* query);

// Runs a COPY FROM STDIN that checks no NULL against a domain, and gives the number of rows. Does nothing if
// the table has no domain. The caller has checked the privileges.
std::optional<uint64> copy_unchecked_nulls(Relation table, const CopyStmt& statement);

// Runs `steps`, which call an aggregate's support functions outside any aggregation, and must name `caller`
// as their context. All that they allocate is freed, once their result has been copied.
Value as_aggregate(Oid result_type, const std::function<Value(Node* caller)>& steps);

// As in_subtransaction(). On a standby, a signal from the server rolls `body` back and is handled only then.
// The result is false if that happened and the signal raised no error.
bool in_yielding_subtransaction(const std::function<void()>& body);

}  // namespace pg_trickle::pg
