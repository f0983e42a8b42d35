// What a function's body may name, whatever its language.
#pragma once

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::pg {

// The words that could name a function, an operator or a type, as written and as SQL folds them.
std::set<std::string> words(std::string_view body);

}  // namespace pg_trickle::pg
