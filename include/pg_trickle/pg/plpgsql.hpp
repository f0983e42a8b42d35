// What the PL/pgSQL functions that are running are doing at this moment.
#pragma once

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::pg {

// Call as the library is loaded. A confined function that returns a text variable as a date or time plans no
// statement for it, so `on_cast` is given that text, unless another plugin takes our place.
void watch_plpgsql(void (*on_cast)(std::string_view));

// The innermost function that is evaluating the arguments of a RAISE, or InvalidOid.
Oid raising_function();
// The types to which the innermost running function will cast the columns of the statement that it is
// planning, for a variable's default, a RETURN or an INTO. None for any other statement or language.
std::vector<Oid> assigned_types();

}  // namespace pg_trickle::pg
