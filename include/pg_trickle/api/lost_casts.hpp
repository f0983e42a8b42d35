// The server keeps no cast that does nothing, so a printed query lacks price::numeric while price is numeric.
// Once price is an integer, that query would divide as integers do.
#pragma once

#include "pg_trickle/catalog/definition.hpp"

namespace pg_trickle::api {

class LostCasts {
 public:
  // Before the columns change. `printed` is what print_query() gave.
  LostCasts(const catalog::Definition& definition, const std::string& printed);

  // Whether `query`, which is that text analysed after the change, may need one of them.
  [[nodiscard]] bool matter_to(Query* query) const;

 private:
  using Type = std::pair<Oid, int32>;  // with its modifier

  std::map<std::pair<Oid, std::string>, Type> input_types_;
  std::map<Type, std::set<std::string>> lost_;  // the names of the columns under them, as typed
  std::set<std::string> aliases_;
  // Where the user's text is not known, the one change of meaning that can be told: which are of integers.
  std::optional<std::vector<bool>> divisions_;
};

}  // namespace pg_trickle::api
