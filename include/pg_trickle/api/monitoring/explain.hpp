// The SQL functions that describe a stream table's definition and plan.
#pragma once

#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::api {

std::vector<std::string> index_advice(const refresh::Compiled& compiled);

}  // namespace pg_trickle::api
