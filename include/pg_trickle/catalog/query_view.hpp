// Changes the view that holds a stream table's query, in place.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::catalog {

// For a query with as many columns, of any types. It takes one lock, where dropping and creating the
// definition's views takes a dozen, and a migration holds those of all its readers at once.
void replace_view_query(Oid view, Query* query);

}  // namespace pg_trickle::catalog
