// What a function's body may name, whatever its language.
#pragma once

#include "pg_trickle/pg/error.hpp"

namespace pg_trickle::pg {

// The words that could name a function, an operator or a type, as written and as SQL folds them.
std::set<std::string> words(std::string_view body);

// Names in lower case unless they are quoted, and single symbols. Comments are left out. Literals are not,
// since one may hold a statement.
using Tokens = std::vector<std::string>;
Tokens tokens_of(std::string_view body);

struct DottedName {
  std::string qualifier;  // empty if there is none
  std::string name;
};
// The names that stand where an item of a FROM clause can.
std::vector<DottedName> relations_named(const Tokens& tokens);
// Those before a parenthesis.
std::vector<DottedName> functions_named(const Tokens& tokens);

// From a system cache whose first key is a name, in any schema.
template <class Form>
std::vector<Form> rows_named(int cache, const std::string& name) {
  std::vector<Form> found;
  if (name.size() >= NAMEDATALEN) return found;
  CatCList* list = PG(SearchSysCacheList1(cache, CStringGetDatum(name.c_str())));
  for (const CatCTup* member : std::span(list->members, list->n_members))
    found.push_back(*reinterpret_cast<const Form*>(GETSTRUCT(&member->tuple)));
  ReleaseSysCacheList(list);
  return found;
}

}  // namespace pg_trickle::pg
