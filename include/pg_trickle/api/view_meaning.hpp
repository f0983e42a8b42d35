// What a view can do and a table cannot.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::api {

// Throws, with the reason, if the view is written through or its rows can depend on who reads it.
void require_table_can_replace(Oid view);

}  // namespace pg_trickle::api
