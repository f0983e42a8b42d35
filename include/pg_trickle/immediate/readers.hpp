// What each reader of an IMMEDIATE table gets: current or stored rows, locks and errors.
#pragma once

#include "pg_trickle/catalog/definition.hpp"

namespace pg_trickle::immediate {

bool is_immediate(Oid table);
catalog::Definition definition_being_read(Oid table);
// Replacing the query drops its view, and keeps no reader out of the table.
Oid lock_query_view(Oid table);
// They may have left the query's result, and then only the sources could have told the current role of them.
bool may_see_stored_rows(Oid table);
// True where a refresh must see what capture sees, and for a role that may dump the sources while it copies
// the table or checks a key on it.
bool reads_stored_rows(Oid table);

// Runs a utility statement, or what stands for it on an IMMEDIATE table. It raises errors the server's way.
void around_utility(Node* statement, void (*run)(Node*, void*), void* argument);

// For LOCK TABLE. `run` has the server execute a statement.
void lock_tables(LockStmt* statement, const std::function<void(LockStmt*)>& run);

// Whether any role may be shown its message. Its context may still quote a row.
bool quotes_no_rows(const pg::Error& error);
// An error that `body` raises reaches any role but the owner with its SQLSTATE alone.
void hiding_errors(Oid table, const std::function<void()>& body);
// COPY table goes round the planner, and COPY (SELECT ...) does not.
Node* copy_by_query(const CopyStmt* original);

}  // namespace pg_trickle::immediate
