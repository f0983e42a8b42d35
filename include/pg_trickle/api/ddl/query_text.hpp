// A stored query as text that the server can analyse afresh, once the columns under it have changed.
#pragma once

#include "pg_trickle/api/ddl/trusted_objects.hpp"

namespace pg_trickle::api {

// Without the casts and the literals' types that the server chose: they suited the old columns, and could
// round or overflow the new. Throws if the text would not mean the same.
std::string print_query(const catalog::Definition& definition);
// Whether the text that the user gave still means the stored query.
bool is_as_typed(const catalog::Definition& definition, const TrustedObjects& trusted);
// Analyses such text as the table's owner, and names the results after the table's columns.
Query* analyze_again(const catalog::Definition& definition, const std::string& text,
                     const TrustedObjects& trusted);

}  // namespace pg_trickle::api
