// What a function's body may use, as far as its words tell. For a body that cannot be analysed before it
// runs.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::api {

// Each name counts for everything that it could mean, in any schema.
struct BodyWords {
  // SQL or PL/pgSQL.
  explicit BodyWords(const std::string& body);

  std::set<std::string> words;          // keywords, names and symbols; none from a comment or a literal
  std::map<int, std::string> literals;  // the quoted ones, by their offset
  // Those behind users' operators too. Each with its second argument, if that is a literal and the last.
  std::set<std::pair<Oid, std::optional<std::string>>> calls;
  std::vector<Oid> types;
  std::set<Oid> relations;  // that it may read
};

// Those that it may read, in any language, and also by a statement in a literal.
std::set<Oid> relations_named_in(std::string_view body);

}  // namespace pg_trickle::api
