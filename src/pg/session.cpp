#include "pg_trickle/pg/session.hpp"

#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/result_set.hpp"

namespace pg_trickle::pg {
namespace {

// By name, in lower case.
using Values = std::map<std::string, std::string>;

std::string folded(std::string name) {
  std::ranges::transform(name, name.begin(), pg_ascii_tolower);
  return name;
}

// The server's own settings are pinned or do not bear on a result.
bool is_custom(std::string_view name) {
  return name.find('.') != std::string_view::npos && !name.starts_with("pg_trickle.");
}

// From ALTER ROLE and ALTER DATABASE; the later ones override.
Values login_values(Oid role) {
  Values values;
  for (const std::vector<Oid>& scope : {std::vector<Oid>{InvalidOid, InvalidOid},
                                        {MyDatabaseId, InvalidOid},
                                        {InvalidOid, role},
                                        {MyDatabaseId, role}}) {
    scan(DbRoleSettingRelationId, DbRoleSettingDatidRolidIndexId, scope, nullptr,
         [&](Relation catalog, HeapTuple row) {
           bool null = false;
           const Datum list =
               PG(heap_getattr(row, Anum_pg_db_role_setting_setconfig, catalog->rd_att, &null));
           for (const std::string& entry : null ? std::vector<std::string>{} : texts_of(list)) {
             const std::string name = folded(entry.substr(0, entry.find('=')));
             if (is_custom(name)) values[name] = entry.substr(name.size() + 1);
           }
         });
  }
  return values;
}

std::string boot_value(config_generic* setting) {
  switch (setting->vartype) {
    case PGC_BOOL:
      return fmt::to_string(reinterpret_cast<config_bool*>(setting)->boot_val);
    case PGC_INT:
      return fmt::to_string(reinterpret_cast<config_int*>(setting)->boot_val);
    case PGC_REAL:
      return fmt::to_string(reinterpret_cast<config_real*>(setting)->boot_val);
    case PGC_ENUM: {
      auto* choice = reinterpret_cast<config_enum*>(setting);
      return PG(config_enum_lookup_by_value(choice, choice->boot_val));
    }
    case PGC_STRING:
      break;
  }
  const char* text = reinterpret_cast<config_string*>(setting)->boot_val;
  return text != nullptr ? text : "";
}

// The value before any login setting. A session that has such a setting has forgotten it.
std::string server_value(config_generic* setting) {
  if (setting->reset_source < PGC_S_GLOBAL) {
    const char* value = PG(GetConfigOptionResetString(setting->name));
    return value != nullptr ? value : "";
  }
  ConfigVariable* first = nullptr;
  ConfigVariable* last = nullptr;
  for (const char* file : std::initializer_list<const char*>{ConfigFileName, PG_AUTOCONF_FILENAME})
    PG(ParseConfigFile(file, false, nullptr, 0, 0, DEBUG1, &first, &last));
  std::string value = boot_value(setting);
  for (const ConfigVariable* line = first; line != nullptr; line = line->next) {
    if (line->name != nullptr && pg_strcasecmp(line->name, setting->name) == 0) value = line->value;
  }
  return value;
}

}  // namespace

SessionOf::SessionOf(Oid role) {
  Values values = login_values(role);
  // Those that need a privilege, such as what to audit, stay as the caller has them.
  std::erase_if(values, [](const auto& entry) {
    const config_generic* setting = PG(compat::find_setting(entry.first.c_str()));
    return setting != nullptr && setting->context != PGC_USERSET;
  });
  for (config_generic* setting : items<config_generic>(PG(compat::changed_settings()))) {
    if (setting->group != CUSTOM_OPTIONS || setting->context != PGC_USERSET ||
        setting->source < PGC_S_GLOBAL || !is_custom(setting->name))
      continue;
    if (const std::string name = folded(setting->name); !values.contains(name))
      values[name] = server_value(setting);
  }
  // A login only warns of a value that is no longer valid.
  for (const auto& entry : values) {
    PG(set_config_option(entry.first.c_str(), entry.second.c_str(), PGC_SUSET, PGC_S_SESSION, GUC_ACTION_SAVE,
                         true, DEBUG1, false));
  }
  become(Role(role), Role(InvalidOid));
}

SessionOf::~SessionOf() { become(session_, current_); }

void SessionOf::become(Role session, Role current) noexcept {
  Oid user = InvalidOid;
  int flags = 0;
  GetUserIdAndSecContext(&user, &flags);
  SetUserIdAndSecContext(user, 0);
  SetSessionAuthorization(session.oid, session.superuser);
  SetCurrentRoleId(current.oid, current.superuser);
  SetUserIdAndSecContext(user, flags);
}

}  // namespace pg_trickle::pg
