// Hashes that are the same in every process and release.
#pragma once

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::pg {

inline uint64 text_hash(std::string_view text) {
  return hash_bytes_extended(reinterpret_cast<const unsigned char*>(text.data()),
                             static_cast<int>(text.size()), 0);
}

}  // namespace pg_trickle::pg
