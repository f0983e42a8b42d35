#include "pg_trickle/pg/names.hpp"

#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/spi.hpp"

namespace pg_trickle::pg {
namespace {

uint64 catalog_change_count = 1;
uint64 resolution_change_count = 1;

}  // namespace

std::string quote_name(const std::string& name) { return PG(quote_identifier(name.c_str())); }

std::string quote_text(const std::string& text) { return PG(quote_literal_cstr(text.c_str())); }

std::string qualified_name(Oid schema, const std::string& name) {
  return PG(quote_qualified_identifier(get_namespace_name(schema), name.c_str()));
}

std::string relation_name(Oid relid) {
  const CatalogRow<FormData_pg_class> relation(RELOID, relid);
  return relation ? qualified_name(relation->relnamespace, NameStr(relation->relname)) : "";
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

uint64 text_hash(std::string_view text) {
  return hash_bytes_extended(reinterpret_cast<const unsigned char*>(text.data()),
                             static_cast<int>(text.size()), 0);
}

Oid relation_owner(Oid relid) {
  const CatalogRow<FormData_pg_class> relation(RELOID, relid);
  return relation ? relation->relowner : InvalidOid;
}

Oid store_schema() { return PG(get_namespace_oid(kStoreSchema, true)); }

Oid store_relation(const std::string& name) {
  const Oid schema = store_schema();
  return PG(get_relname_relid(name.c_str(), schema));
}

Oid store_owner() { return BOOTSTRAP_SUPERUSERID; }

void execute_as_store_owner(const std::string& sql) {
  // The session's defaults are its user's choice, and would be applied without that user's privileges.
  const LocalSettings settings;
  settings.set("default_tablespace", "").set("default_table_access_method", "heap");
  execute_unseen(store_owner(), sql);
}

void revoke_all(Oid relid) {
  const RunAs reader(store_owner());
  const TextRows grantees = select_latest(
      fmt::format("SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END "
                  "FROM pg_class, aclexplode(relacl) WHERE oid = {} AND grantee <> relowner",
                  relid));
  for (const auto& grantee : grantees) {
    execute_as_store_owner(fmt::format("REVOKE ALL ON {} FROM {}", relation_name(relid), grantee[0]));
  }
}

uint64 catalog_changes() { return catalog_change_count; }

uint64 resolution_changes() { return resolution_change_count; }

void watch_catalogs() {
  CacheRegisterRelcacheCallback([](Datum, Oid) { ++catalog_change_count; }, 0);
  for (const int cache : {TYPEOID, NAMESPACEOID, PUBLICATIONOID, PUBLICATIONNAMESPACE}) {
    CacheRegisterSyscacheCallback(
        cache, [](Datum, int, uint32) { ++catalog_change_count; }, 0);
  }
  for (const int cache : {PROCOID, OPEROID, CLAOID, AMPROCNUM, ENUMOID, COLLOID, TSCONFIGOID, TSCONFIGMAP,
                          TSDICTOID, AUTHOID, AUTHMEMROLEMEM}) {
    CacheRegisterSyscacheCallback(
        cache,
        [](Datum, int, uint32) {
          ++catalog_change_count;
          ++resolution_change_count;
        },
        0);
  }
}

}  // namespace pg_trickle::pg
