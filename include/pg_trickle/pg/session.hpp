// Stands in for a role's own connection.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::pg {

// Makes `role` the session user, and gives the settings of applications and of other extensions the values
// that a new connection of that role would have. One that the role lacks does not exist meanwhile, and one
// that only the role has does not exist afterwards. The current user is left to RunAs, which must follow.
class SessionOf : Scope {
 public:
  explicit SessionOf(Oid role);
  ~SessionOf() noexcept(false);  // NOLINT(bugprone-exception-escape)

  // Call before running anything that may ask for a setting.
  static void hide_lacking_settings();

 private:
  struct Role {
    explicit Role(Oid id) : oid(id), superuser(id != InvalidOid && PG(superuser_arg(id))) {}
    Oid oid;
    bool superuser;
  };

  static void become(Role session, Role current) noexcept;

  void define_missing(const std::string& name);
  void hide_added_settings();

  static inline SessionOf* innermost = nullptr;

  Confinement confinement_;
  Oid role_;
  SessionOf* outer_ = innermost;
  std::set<std::string> own_names_;                  // the role's settings, in lower case
  std::set<std::string> added_;                      // for the role
  std::vector<config_generic*> hidden_;              // from the role
  std::optional<std::set<config_generic*>> listed_;  // the placeholders before its code ran
  Role session_{GetSessionUserId()};
  Role current_{GetCurrentRoleId()};
  LocalSettings settings_;
};

// Whether we act for a role that this release could not make the session user. The role's code would then
// find the caller there, so it may not ask.
bool has_callers_session_user();
void refuse_session_user(Query* statement);

}  // namespace pg_trickle::pg
