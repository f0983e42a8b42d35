// Finds the row on which a stream table's query fails. The server's error seldom names it.
#pragma once

#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::refresh {

// Adds it to the error's detail, unless no single row is to blame or the search takes over `milliseconds`.
// Needs the owner's role, and a transaction that the error has left usable. It names only what the owner may
// read.
void name_failing_row(const Compiled& compiled, const pg::Error& error, int milliseconds);

}  // namespace pg_trickle::refresh
