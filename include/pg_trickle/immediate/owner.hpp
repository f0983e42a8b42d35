// A read runs the owner's query in the reader's session, which must learn nothing by it but the table's rows.
#pragma once

#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::immediate {

// An error that `body` raises reaches any role but the owner with its SQLSTATE alone.
void hiding_errors(Oid table, const std::function<void()>& body);

}  // namespace pg_trickle::immediate
