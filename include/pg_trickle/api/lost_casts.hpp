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
  std::map<std::pair<Oid, std::string>, std::string> input_types_;
  std::set<std::string> cast_names_;  // of the columns under them, as typed
  // Where the user's text is not known, the one change of meaning that can be told.
  std::optional<int> integer_divisions_;
};

}  // namespace pg_trickle::api
