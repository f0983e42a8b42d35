// The settings that can change a query's result. A stream table keeps the values that it was created under.
#include "pg_trickle/catalog/definition.hpp"

#include "pg_trickle/pg/confinement.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::catalog {
namespace {

// The schemas themselves, since "$user" means something else to a worker, and never anyone's temporary one.
std::string resolved_search_path() {
  std::string path = "pg_catalog, ";
  for (const Oid schema : pg::oids(PG(fetch_search_path(false)))) {
    if (schema == PG_CATALOG_NAMESPACE || PG(isAnyTempNamespace(schema))) continue;
    path += pg::quote_name(PG(get_namespace_name(schema))) + ", ";
  }
  return path + "pg_temp";
}

}  // namespace

PinnedSettings settings_to_pin() {
  PinnedSettings pinned{{"search_path", resolved_search_path()}};
  for (const char* name : pg::kPinnedSettings)
    pinned.emplace_back(name, PG(GetConfigOption(name, false, false)));
  return pinned;
}

bool session_has(const std::string& name, std::string_view pinned) {
  if (name == "search_path") return settings_to_pin().front().second == pinned;
  const std::string_view value = PG(GetConfigOption(name.c_str(), false, false));
  // Drivers ask for the one, and servers are set up with the other.
  const auto is_utc = [](std::string_view zone) { return zone == "UTC" || zone == "Etc/UTC"; };
  return value == pinned || (name == "TimeZone" && is_utc(value) && is_utc(pinned));
}

void apply_pinned_settings(const Definition& definition, const pg::LocalSettings& settings) {
  Assert(pg::is_confined());
  for (const auto& pinned : definition.pinned_settings) {
    const char* name = pinned.first.c_str();
    if (pinned.second != PG(GetConfigOption(name, false, false))) settings.set(name, pinned.second);
  }
  // Generated SQL is written for these.
  settings.set("standard_conforming_strings", "on")
      .set("transform_null_equals", "off")
      .set("row_security", "on");
  // These make a scan lose rows, or refuse a view.
  settings.set("gin_fuzzy_search_limit", "0");
  const char* restricted = PG(GetConfigOption("restrict_nonsystem_relation_kind", true, false));
  if (restricted != nullptr && *restricted != '\0') settings.set("restrict_nonsystem_relation_kind", "");
}

}  // namespace pg_trickle::catalog
