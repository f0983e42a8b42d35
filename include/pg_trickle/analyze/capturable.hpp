// Whether our triggers would see every write to a table.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::analyze {

// How why_uncapturable() begins for one.
inline constexpr const char* kMaterializedView = "the materialized view ";

// Names what keeps changes to `members`, the tables that store a source, from being captured; empty if
// nothing.
std::string why_uncapturable(const std::vector<Oid>& members);

}  // namespace pg_trickle::analyze
