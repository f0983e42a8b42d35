// Whether a table can take a view's place.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::api {

// Throws, with the reason, if the view is written through, its rows can depend on who reads it, or they have
// an order.
void require_table_can_replace(Oid view);
// Throws if a publication would take in the view or materialized view, once it is a table.
void require_unpublished(Oid view);

// Throws, with the reason, unless it does.
void require_same_for_all_readers(Oid view);
// The hint for a view that cannot be converted.
std::string accelerate_instead(Oid view);

}  // namespace pg_trickle::api
