// Functions as the catalog has them, and what a body in text may name.
#pragma once

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::pg {

// From a column that holds "name=value" for each setting. The names are in lower case.
std::map<std::string, std::string> settings_in(Value column);

struct Function : CatalogRow<FormData_pg_proc> {
  explicit Function(Oid oid) : CatalogRow(PROCOID, oid) {}

  [[nodiscard]] bool is_in_c() const {
    return (*this)->prolang == ClanguageId || (*this)->prolang == INTERNALlanguageId;
  }
  // Its body or its symbol. Empty if the body is kept parsed.
  [[nodiscard]] std::string source() const;
  [[nodiscard]] Node* parsed_source() const { return tree_in(field(Anum_pg_proc_prosqlbody)); }
  [[nodiscard]] Node* defaults() const { return tree_in(field(Anum_pg_proc_proargdefaults)); }
  [[nodiscard]] auto settings() const { return settings_in(field(Anum_pg_proc_proconfig)); }
};

std::string lower_case(std::string text);
bool is_among(std::string_view word, std::initializer_list<std::string_view> choices);

// The words that could name a function, an operator or a type, in any language and wherever they stand.
std::set<std::string> words(std::string_view body);

// Names in lower case unless they are quoted, and single symbols. Comments are left out. Literals are not,
// since one may hold a statement.
using Tokens = std::vector<std::string>;
Tokens tokens_of(std::string_view body);
// For SQL or PL/pgSQL, by the server's scanner. Every number is "0", and a quoted literal is a quote and its
// text. Those are also put in `literals`, by their offset.
Tokens sql_tokens_of(const std::string& body, std::map<int, std::string>& literals);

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
