#include "pg_trickle/catalog/format.hpp"

#include "pg_trickle/catalog/constants.hpp"
#include "pg_trickle/pg/cache.hpp"
#include "pg_trickle/pg/settings.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/policy/releases.hpp"

namespace pg_trickle::catalog {
namespace {

int stored_format() {
  return DatumGetInt32(Constants(pg::store_relation("format")).find("version", INT4OID).value_or(0));
}

}  // namespace

bool store_is_usable() {
  static pg::Cache<Oid, bool> cache;
  const Oid view = pg::store_relation("format");
  return view != InvalidOid && cache.get(view, [&](pg::Watch& watch) {
    watch.relation(view);
    return stored_format() == kFormat && !policy::required_release(pg::running_release());
  });
}

pg::Error unusable_store_error() {
  if (pg::store_schema() == InvalidOid)
    return {ERRCODE_UNDEFINED_OBJECT, "extension \"pg_trickle\" is not installed"};
  if (const auto release = policy::required_release(pg::running_release())) {
    return {ERRCODE_FEATURE_NOT_SUPPORTED,
            fmt::format("pg_trickle cannot rely on the triggers of PostgreSQL {}",
                        PG(GetConfigOption("server_version", false, false))),
            "", fmt::format("Update the server to {} or later.", *release)};
  }
  return {ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
          "the pg_trickle library does not match the version of the extension in this database", "",
          stored_format() < kFormat ? "Run ALTER EXTENSION pg_trickle UPDATE."
                                    : "Install the files of the newer version, and restart the server."};
}

}  // namespace pg_trickle::catalog
