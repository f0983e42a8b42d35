// Whether a view gives every reader the same.
//
// A view's tables are read with its owner's rights, but its expressions are evaluated in the reader's
// session: under that role, and under those settings.
#include "pg_trickle/api/conversion/checks.hpp"

#include "pg_trickle/analyze/session_use.hpp"
#include "pg_trickle/api/lifecycle/define.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"

namespace pg_trickle::api {
namespace {

using fmt::format;

// A role that may read the view, or one above it, and may not execute the function; empty if there is none.
std::string reader_without(Oid function, Oid view) {
  if (PG(pg::compat::may_execute(function, ACL_ID_PUBLIC))) return "";
  const pg::RunAs caller(GetUserId());
  const pg::TextRows roles = pg::select_latest(format(R"(
    WITH RECURSIVE views(oid) AS (
      SELECT {}::oid UNION
      SELECT ev_class FROM views JOIN pg_depend ON refobjid = views.oid JOIN pg_rewrite r ON r.oid = objid
      WHERE classid = 'pg_rewrite'::regclass AND refclassid = 'pg_class'::regclass
        AND EXISTS (SELECT FROM pg_class WHERE oid = ev_class AND relkind = 'v'))
    SELECT rolname FROM views, (SELECT rolname FROM pg_roles WHERE rolname !~ '^pg_' UNION ALL SELECT 'public') roles
    WHERE has_any_column_privilege(rolname, views.oid, 'SELECT') AND NOT has_function_privilege(rolname, {}::oid, 'EXECUTE')
    LIMIT 1)",
                                                      view, function));
  return roles.empty() ? "" : roles[0][0];
}

class ReaderCheck final : analyze::SessionUse {
 public:
  explicit ReaderCheck(Oid view) : SessionUse(pg::relation_owner(view)), view_(view) { visit_view(view); }

 private:
  [[nodiscard]] pg::Error refusal(const std::string& why, const std::string& cure) const {
    const std::string subject =
        open_functions().empty()
            ? "It"
            : format("It calls {}, which", PG(format_procedure(open_functions().front())));
    return pg::Error(
        ERRCODE_FEATURE_NOT_SUPPORTED,
        format("cannot convert {} because its rows can depend on who reads it", pg::relation_name(view_)),
        format("{} {}.", subject, why),
        cure + "A stream table holds its owner's rows. " + accelerate_instead(view_));
  }

  [[nodiscard]] pg::Error refusal(const std::string& why) const override { return refusal(why, ""); }

  void on_setting(const std::string& name, const std::string& use) override {
    throw refusal(format("uses {}, which can depend on the reader's {}", use, name),
                  name == "timezone_abbreviations" ? "Name the zone in full, as in 'Asia/Kolkata'. "
                  : !open_functions().empty()      ? format("Give the function a SET {} clause. ", name)
                  : name == "TimeZone"
                      ? "Name a zone, as in at AT TIME ZONE 'UTC', and give intervals in hours. "
                      : "");
  }

  void on_call(Oid function) override {
    if (const std::string role = reader_without(function, view_); !role.empty())
      refuse(format("calls {}, which its reader {} may not execute", PG(format_procedure(function)), role));
  }

  void visit_view(Oid oid) {
    if (!views_.insert(oid).second) return;
    const pg::OpenRelation view(oid, AccessShareLock);
    if (RelationHasSecurityInvoker(view.get()))
      refuse(format("rests on the security_invoker view {}", pg::relation_name(oid)));
    const Oid outer = std::exchange(owner_, view->rd_rel->relowner);
    visit(pg::node(stored_query(oid)));
    owner_ = outer;
  }

  void on_relation(Oid relid) override {
    if (PG(get_rel_relkind(relid)) == RELKIND_VIEW) return visit_view(relid);
    if (PG(check_enable_rls(relid, owner_, true)) == RLS_ENABLED)
      refuse(format("reads {0}. Row security applies to {0}", pg::relation_name(relid)));
  }

  Oid view_;
  Oid owner_ = InvalidOid;  // of the innermost view
  std::set<Oid> views_;
};

}  // namespace

void require_same_for_all_readers(Oid view) { const ReaderCheck check(view); }

}  // namespace pg_trickle::api
