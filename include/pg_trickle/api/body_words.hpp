// What a function's body may use, as far as its words tell. For a body that cannot be analysed before it
// runs.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::api {

// Each name counts for everything that it could mean, in any schema.
struct BodyWords {
  // SQL or PL/pgSQL.
  explicit BodyWords(const std::string& body);

  std::set<std::string> words;  // keywords, names and symbols; none from a comment or a literal
  std::set<Oid> functions;      // those behind users' operators too
  std::vector<Oid> types;
  Oid relation = InvalidOid;  // one that it may read
};

}  // namespace pg_trickle::api
