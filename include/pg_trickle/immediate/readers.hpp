// Which reads are brought up to date, and which get the stored rows.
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

}  // namespace pg_trickle::immediate
