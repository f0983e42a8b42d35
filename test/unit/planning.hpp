// The fixture of the server-free tests of plans.
#pragma once

#include <gmock/gmock.h>

#include "pg_trickle/delta/stage_sql.hpp"

namespace pg_trickle::delta {

class Planning : public testing::Test {
 protected:
  // A source with two integer columns, the first its key.
  Rel source(const std::string& table = "t", const std::string& key = "id", const std::string& other = "n") {
    const int index = static_cast<int>(query.sources.size());
    query.sources.push_back({table, {}, {{1}}});
    return make(Scan{{Input::Source, index}, {integer(1, key), integer(2, other)}});
  }

  ColumnId integer(int attnum = 0, const std::string& source_name = "") {
    return query.add_column({{.name = "integer",
                              .equals = "=",
                              .less = "<",
                              .at_most = "<=",
                              .at_least = ">=",
                              .greater = ">",
                              .null = "NULL::integer",
                              .index = IndexMethod::Btree},
                             source_name,
                             attnum});
  }

  Plan planned(Rel root, const ColumnList& outputs) {
    query.root = std::move(root);
    query.outputs = outputs;
    return plan(query, names(outputs));
  }

  Query query;
};

}  // namespace pg_trickle::delta
