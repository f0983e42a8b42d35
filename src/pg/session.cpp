#include "pg_trickle/pg/session.hpp"

#include "pg_trickle/pg/functions.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/settings.hpp"
#include "pg_trickle/policy/releases.hpp"

namespace pg_trickle::pg {
namespace {

// By name, in lower case.
using Values = std::map<std::string, std::string>;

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
           for (const auto& [name, value] :
                settings_in(field_of(catalog, row, Anum_pg_db_role_setting_setconfig)))
             values[name] = value;
         });
  }
  std::erase_if(values, [](const auto& entry) { return !is_custom(entry.first); });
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

bool can_change_session_user() {
  static const bool can =
      !policy::guards_session_user(running_release()) || PG(superuser_arg(GetAuthenticatedUserId()));
  return can;
}

// One that no library defines, such as an application's.
bool is_placeholder(const config_generic* setting) {
  return (setting->flags & GUC_CUSTOM_PLACEHOLDER) != 0 &&
         std::strchr(setting->name, compat::kHiddenMark) == nullptr;
}

// Hidden placeholders that the session never had, by name. The server would not free them, so they serve
// again.
std::map<std::string, config_generic*> spare_settings;
// The placeholders that each role's own code has made, which its own connection would have from then on.
std::map<Oid, std::set<std::string>> made_by_code;

// The value before any login setting, if there is one. A session that has such a setting has forgotten it.
std::optional<std::string> server_value(config_generic* setting) {
  if (is_placeholder(setting) && setting->reset_source == PGC_S_DEFAULT) return std::nullopt;
  if (setting->reset_source < PGC_S_GLOBAL) {
    const char* value = PG(GetConfigOptionResetString(setting->name));
    return value != nullptr ? value : "";
  }
  ConfigVariable* first = nullptr;
  ConfigVariable* last = nullptr;
  for (const char* file : std::initializer_list<const char*>{ConfigFileName, PG_AUTOCONF_FILENAME})
    PG(ParseConfigFile(file, false, nullptr, 0, 0, DEBUG1, &first, &last));
  std::optional<std::string> value =
      is_placeholder(setting) ? std::nullopt : std::optional(boot_value(setting));
  for (const ConfigVariable* line = first; line != nullptr; line = line->next) {
    if (line->name != nullptr && pg_strcasecmp(line->name, setting->name) == 0) value = line->value;
  }
  return value;
}

}  // namespace

SessionOf::SessionOf(Oid role) : confinement_(role), role_(role) {
  Values values = login_values(role);
  for (const std::string& name : made_by_code[role]) values.try_emplace(name);
  // Those that need a privilege, such as what to audit, stay as the caller has them.
  std::erase_if(values, [](const auto& entry) {
    const config_generic* setting = PG(compat::find_setting(entry.first.c_str()));
    return setting != nullptr && setting->context != PGC_USERSET;
  });
  for (const auto& entry : values) own_names_.insert(entry.first);
  for (config_generic* setting : PG(compat::all_settings())) {
    if (setting->group != CUSTOM_OPTIONS || setting->context != PGC_USERSET || setting->source < PGC_S_GLOBAL)
      continue;
    const std::string name = lower_case(setting->name);
    if (!is_custom(name) || name.find(compat::kHiddenMark) != std::string::npos || values.contains(name))
      continue;
    const std::optional<std::string> value = server_value(setting);
    values[name] = value.value_or("");
    if (value) own_names_.insert(name);
  }
  // A parallel worker would be given the hidden ones.
  if (values.size() > own_names_.size())
    settings_.set("max_parallel_workers_per_gather", "0").set("max_parallel_maintenance_workers", "0");
  for (const auto& entry : values) {
    define_missing(entry.first);
    // A login only warns of a value that is no longer valid.
    PG(set_config_option(entry.first.c_str(), entry.second.c_str(), PGC_SUSET, PGC_S_SESSION, GUC_ACTION_SAVE,
                         true, DEBUG1, false));
  }
  // Notices and logged plans can quote the role's data.
  if (!PG(has_privs_of_role(GetUserId(), role))) settings_.set("client_min_messages", "error");
  if (can_change_session_user()) {
    become(Role(role), Role(InvalidOid));
  } else {
    become(session_, Role(role));
  }
  innermost = this;
}

SessionOf::~SessionOf() noexcept(false) {  // NOLINT(bugprone-exception-escape)
  innermost = outer_;
  become(session_, current_);
  hide_added_settings();
  for (config_generic* setting : hidden_) compat::reveal_setting(setting);
}

void SessionOf::define_missing(const std::string& name) {
  if (PG(compat::find_setting(name.c_str())) != nullptr) return;
  if (const auto spare = spare_settings.extract(name)) {
    compat::reveal_setting(spare.mapped());
  } else {
    PG(set_config_option(name.c_str(), "", PGC_SUSET, PGC_S_SESSION, GUC_ACTION_SAVE, false, DEBUG1, false));
  }
  if (PG(compat::find_setting(name.c_str())) != nullptr) added_.insert(name);
}

void SessionOf::hide_lacking_settings() {
  if (innermost == nullptr || innermost->listed_) return;
  std::set<config_generic*>& listed = innermost->listed_.emplace();
  for (config_generic* setting : PG(compat::all_settings())) {
    if (!is_placeholder(setting)) continue;
    listed.insert(setting);
    // Otherwise it comes from the server's configuration, or from the SET clause of the function being
    // entered.
    const char* value = *reinterpret_cast<config_string*>(setting)->variable;
    const bool is_blank = (value == nullptr || *value == '\0') &&
                          (setting->source == PGC_S_DEFAULT || setting->source >= PGC_S_GLOBAL);
    if (!is_blank || innermost->own_names_.contains(lower_case(setting->name))) continue;
    innermost->hidden_.push_back(setting);
    compat::hide_setting(setting);
  }
}

// By name, since loading a library replaces its placeholders.
void SessionOf::hide_added_settings() {
  std::span<config_generic*> settings;
  try {
    if (listed_) settings = PG(compat::all_settings());
  } catch (const Error&) {
    if (!unwinding()) throw;
  }
  for (config_generic* setting : settings) {
    if (!is_placeholder(setting) || (listed_ && listed_->contains(setting))) continue;
    added_.insert(lower_case(setting->name));
    made_by_code[role_].insert(lower_case(setting->name));
  }
  for (const std::string& name : added_) {
    config_generic* setting = PG(compat::find_setting(name.c_str()));
    if (setting == nullptr || !is_placeholder(setting)) continue;
    compat::hide_setting(setting);
    spare_settings[name] = setting;
  }
}

void SessionOf::become(Role session, Role current) noexcept {
  Oid user = InvalidOid;
  int flags = 0;
  GetUserIdAndSecContext(&user, &flags);
  SetUserIdAndSecContext(user, 0);
  // Those releases refuse to set is_superuser in parallel mode. It is back before any worker could copy it.
  int parallel_levels = 0;
  for (; IsInParallelMode() && policy::guards_session_user(running_release()); ++parallel_levels)
    ExitParallelMode();
  if (session.oid != GetSessionUserId()) SetSessionAuthorization(session.oid, session.superuser);
  SetCurrentRoleId(current.oid, current.superuser);
  for (; parallel_levels > 0; --parallel_levels) EnterParallelMode();
  SetUserIdAndSecContext(user, flags);
}

bool has_callers_session_user() {
  return GetSessionUserId() != GetOuterUserId() && !can_change_session_user();
}

void refuse_session_user(Query* statement) {
  if (!has_callers_session_user()) return;
  walk(node(statement), [](Node* found, int) {
    if (!(IsA(found, SQLValueFunction) && castNode(SQLValueFunction, found)->op == SVFOP_SESSION_USER) &&
        !(IsA(found, FuncExpr) && castNode(FuncExpr, found)->funcid == F_SESSION_USER))
      return true;
    throw Error(ERRCODE_FEATURE_NOT_SUPPORTED,
                fmt::format("this release of PostgreSQL cannot make {} the session_user for a stream table",
                            role_name(GetOuterUserId())),
                "", "Upgrade to 15.9 or 16.5, or connect as that role.");
  });
}

}  // namespace pg_trickle::pg
