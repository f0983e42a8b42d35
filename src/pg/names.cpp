#include "pg_trickle/pg/names.hpp"

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::pg {

std::string quote_name(const std::string& name) { return PG(quote_identifier(name.c_str())); }

std::string quote_text(const std::string& text) { return PG(quote_literal_cstr(text.c_str())); }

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
