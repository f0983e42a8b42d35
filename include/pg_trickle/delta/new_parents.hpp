// An order that comes with its lines is in three terms of a join's delta, two of which cancel out only at the
// end. This makes them cancel before they are joined to anything else.
//
// The terms with the lines' delta come in pairs, dL x O - dL x dO. Let K be the keys that dO adds, and O|K
// the orders that have one. Then O - dO = (O - O|K) - (dO - O|K), whatever the tables hold. So the first of a
// pair keeps only the lines whose key is not in K, and the second gets dO - O|K, netted, in which a new order
// leaves nothing.
#pragma once

#include "pg_trickle/delta/derivative.hpp"

namespace pg_trickle::delta {

// Begins the name of the WITH query for dO - O|K.
inline constexpr std::string_view kNettedParentsPrefix = "pg_trickle_parents_";

// `terms` are those of `rel`, one for each subset of its changed tables.
Terms cancel_new_parents(Builder& builder, const Rel& rel, Terms terms);

}  // namespace pg_trickle::delta
