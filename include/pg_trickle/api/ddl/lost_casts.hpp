// The server keeps no cast that does nothing, so a printed query lacks price::numeric while price is numeric.
// Once price is an integer, that query would divide as integers do.
//
// Nothing tells where such a cast stood. So every expression is taken to have had one, unless the user's text
// is known and casts nothing to its type.
#pragma once

#include "pg_trickle/catalog/definition.hpp"

namespace pg_trickle::api {

class LostCasts {
 public:
  // Before the columns change.
  explicit LostCasts(const catalog::Definition& definition);

  // Whether `query`, which is the printed one analysed after the change, could need one.
  [[nodiscard]] bool matter_to(Query* query) const;

  using Type = std::pair<Oid, int32>;  // with its modifier, and without its domain
  struct Expression {
    Type type;
    bool divides;
  };

 private:
  std::map<std::pair<Oid, std::string>, Type> inputs_;
  std::vector<Expression> expressions_;
  std::optional<std::set<Type>> targets_;  // of the casts in the user's text
};

}  // namespace pg_trickle::api
