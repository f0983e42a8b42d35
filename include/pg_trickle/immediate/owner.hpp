// A read runs the owner's query in the reader's session, which must learn nothing by it but the table's rows.
#pragma once

#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::immediate {

// Whether any role may be shown its message. Its context may still quote a row.
bool quotes_no_rows(const pg::Error& error);
// An error that `body` raises reaches any role but the owner with its SQLSTATE alone.
void hiding_errors(Oid table, const std::function<void()>& body);

}  // namespace pg_trickle::immediate
