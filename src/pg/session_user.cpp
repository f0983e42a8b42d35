#include "pg_trickle/pg/session_user.hpp"

#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::pg {

bool guards_session_user() {
  static const int release = std::stoi(PG(GetConfigOption("server_version_num", false, false)));
  return release < 150009 || (release >= 160000 && release < 160005);
}

bool can_change_session_user() {
  static const bool can = !guards_session_user() || PG(superuser_arg(GetAuthenticatedUserId()));
  return can;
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
