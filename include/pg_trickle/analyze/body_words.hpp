// What a function's body may use, as far as its words tell. For a body that cannot be analysed before it
// runs.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::analyze {

// Each name counts for everything that it could mean, in any schema.
struct BodyWords {
  // SQL or PL/pgSQL. The variables are its parameters, with their types.
  explicit BodyWords(const std::string& body, std::map<std::string, Oid> variables = {});

  std::set<std::string> words;          // keywords, names and symbols; none from a comment or a literal
  std::map<int, std::string> literals;  // the quoted ones, by their offset
  // Those behind users' operators too. Each with its second argument, if that is a literal and the last.
  std::set<std::pair<Oid, std::optional<std::string>>> calls;
  // The functions that it may give a date, which they take for its local midnight.
  std::set<std::string> promoting_calls;
  std::vector<Oid> types;
  std::set<Oid> relations;  // that it may read
};

}  // namespace pg_trickle::analyze
