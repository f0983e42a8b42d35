#include "pg_trickle/pg/names.hpp"

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::pg {

std::string quote_name(const std::string& name) { return PG(quote_identifier(name.c_str())); }

std::string quote_text(const std::string& text) { return PG(quote_literal_cstr(text.c_str())); }

std::string clipped(const std::string& text, size_t bytes) {
  return text.substr(0, pg_mbcliplen(text.c_str(), static_cast<int>(text.size()), static_cast<int>(bytes)));
}

std::string free_name(const std::string& stem, const std::function<bool(const std::string&)>& is_taken) {
  for (int number = 1;; ++number) {
    const std::string suffix = number == 1 ? "" : fmt::format("_{}", number);
    std::string name = clipped(stem, NAMEDATALEN - 1 - suffix.size()) + suffix;
    if (!is_taken(name)) return name;
  }
}

char* printed(Oid type, Datum value) {
  Oid output = InvalidOid;
  bool is_varlena = false;
  PG(getTypeOutputInfo(type, &output, &is_varlena));
  return PG(OidOutputFunctionCall(output, value));
}

std::string qualified_name(Oid schema, const std::string& name) {
  return PG(quote_qualified_identifier(get_namespace_name(schema), name.c_str()));
}

std::string relation_name(Oid relid) {
  const CatalogRow<FormData_pg_class> relation(RELOID, relid);
  return relation ? qualified_name(relation->relnamespace, NameStr(relation->relname)) : "";
}

std::string described(const ObjectAddress& object) {
  const char* description = PG(getObjectDescription(&object, true));
  return description != nullptr ? description : "";
}

RangeVar* parse_name(const std::string& name) {
  return PG(makeRangeVarFromNameList(textToQualifiedNameList(cstring_to_text(name.c_str()))));
}

std::string role_name(Oid role) { return quote_name(PG(GetUserNameFromId(role, false))); }

std::string type_name(Oid type, int32 typmod) {
  return PG(format_type_extended(type, typmod, FORMAT_TYPE_TYPEMOD_GIVEN | FORMAT_TYPE_FORCE_QUALIFY));
}

std::string collate_clause(Oid type, Oid collation) {
  if (collation == InvalidOid || collation == PG(get_typcollation(type))) return "";
  const CatalogRow<FormData_pg_collation> row(COLLOID, collation);
  return " COLLATE " + qualified_name(row->collnamespace, NameStr(row->collname));
}

std::string operator_name(Oid op) {
  const CatalogRow<FormData_pg_operator> row(OPEROID, op);
  return fmt::format("OPERATOR({}.{})", quote_name(PG(get_namespace_name(row->oprnamespace))),
                     NameStr(row->oprname));
}

void print_exactly(const LocalSettings& settings) {
  settings.set("extra_float_digits", "3").set("DateStyle", "ISO").set("IntervalStyle", "postgres");
}

std::string query_sql(Query* query) {
  const LocalSettings settings;
  print_exactly(settings.set("search_path", "pg_catalog, pg_temp"));
  Query* printed = copy(query);
  const std::string text = PG(pg_get_querydef(printed, false));
  return text.substr(text.find_first_not_of(' '));
}

}  // namespace pg_trickle::pg
