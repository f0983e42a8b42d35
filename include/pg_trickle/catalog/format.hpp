// Whether this library may use what is derived in this database: ledgers, buffers and stages.
//
// While it may not, nothing is captured or refreshed, and the ledgers read as empty. Stream tables keep their
// rows and definitions, and are rebuilt afterwards.
#pragma once

#include "pg_trickle/pg/error.hpp"

namespace pg_trickle::catalog {

// Raise it, in the install and update scripts too, with any change to how those are stored.
inline constexpr int kFormat = 3;

// False also where the extension is not installed.
bool store_is_usable();
// Says why not, and what to do about it.
pg::Error unusable_store_error();

inline void require_usable_store() {
  if (!store_is_usable()) throw unusable_store_error();
}

}  // namespace pg_trickle::catalog
