// Notices a function that is marked IMMUTABLE and is not, as we run it. A delta would take back rows that
// such a function never gave.
//
// Each statement and expression of a function passes through the planner before it first runs. What it
// consults there is put down to every function that is running, and remembered for as long as the plan may
// be.
#pragma once

#include "pg_trickle/analyze/dependencies.hpp"

namespace pg_trickle::analyze {

// Call once a confined function has been entered.
void observe_call(Oid function, bool was_used);
// Call while one is running, before a statement is planned. Text that it casts to a date or time is made to
// pass through observe_time().
void observe_statement(Query* statement, const char* text);
void observe_time(std::string_view text);

// One of those that a query may call and that this process has caught out, with what it did; empty if none.
std::string find_false_immutable(const Dependencies& dependencies);

}  // namespace pg_trickle::analyze
