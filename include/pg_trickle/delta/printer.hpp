// IR to SQL.
#pragma once

#include "pg_trickle/delta/plan.hpp"

namespace pg_trickle::delta {

using Strings = std::vector<std::string>;

// SELECT `items` over the rows of `rel`.
std::string select(const Plan& plan, const Rel& rel, const Strings& items);

// An input's delta is a named relation: a source's has a column aN for each captured attribute N, a stage's
// has the columns s1, s2 and so on, and both end with the weight w.
std::string delta_name(Input input);

Strings names(const ColumnList& columns, const std::string& suffix = "");
std::string joined(const Strings& parts, const char* separator = ", ");
Strings operator+(Strings left, const Strings& right);
std::string union_all(const Strings& selects);
// The locator's index expressions, given what its columns are called.
Strings locate(Locator::Kind kind, Strings columns);

}  // namespace pg_trickle::delta
