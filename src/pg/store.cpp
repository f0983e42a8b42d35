#include "pg_trickle/pg/store.hpp"

#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/spi.hpp"

namespace pg_trickle::pg {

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
  execute_internal(store_owner(), sql);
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

Oid store_function(const std::string& name, const std::optional<std::vector<Oid>>& arguments) {
  List* qualified =
      PG(lappend(lappend(NIL, makeString(pstrdup(kStoreSchema))), makeString(pstrdup(name.c_str()))));
  // The server wants an array even where it ignores the types.
  const std::vector<Oid> types = arguments.value_or(std::vector{InvalidOid});
  return PG(LookupFuncName(qualified, arguments ? static_cast<int>(types.size()) : -1, types.data(), true));
}

}  // namespace pg_trickle::pg
