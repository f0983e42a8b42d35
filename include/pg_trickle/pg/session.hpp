// Stands in for a role's own connection.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::pg {

// Makes `role` the session user, and gives the settings of applications and of other extensions the values
// that a new connection of that role would have. The current user is left to RunAs, which must follow.
class SessionOf : Scope {
 public:
  explicit SessionOf(Oid role);
  ~SessionOf();

 private:
  struct Role {
    explicit Role(Oid id) : oid(id), superuser(id != InvalidOid && PG(superuser_arg(id))) {}
    Oid oid;
    bool superuser;
  };

  static void become(Role session, Role current) noexcept;

  Role session_{GetSessionUserId()};
  Role current_{GetCurrentRoleId()};
  LocalSettings settings_;
};

}  // namespace pg_trickle::pg
