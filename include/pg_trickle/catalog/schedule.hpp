// A definition's schedule.
#pragma once

#include "pg_trickle/pg/scope.hpp"
#include "pg_trickle/policy/schedule.hpp"

namespace pg_trickle::catalog {

// What policy::parse_schedule() reads, and whatever else the server reads as an interval. Throws as that
// does.
policy::Schedule read_schedule(const std::string& text);

}  // namespace pg_trickle::catalog
