#include "pg_trickle/api/view_meaning.hpp"

#include "pg_trickle/api/define.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"

namespace pg_trickle::api {
namespace {

using fmt::format;

bool may_be_written_by_others(Oid view) {
  const pg::RunAs caller(GetUserId());
  return !pg::select_latest(format(R"(
    SELECT FROM pg_class c,
      LATERAL (SELECT relacl UNION ALL SELECT attacl FROM pg_attribute WHERE attrelid = c.oid) acl, aclexplode(acl.relacl)
    WHERE c.oid = {} AND grantee <> relowner AND privilege_type IN ('INSERT', 'UPDATE', 'DELETE')
      AND pg_relation_is_updatable(c.oid, false) <> 0)",
                                   view))
              .empty();
}

// The owner can write through any simple view, so only these signs tell that someone does.
std::string why_written_through(Oid oid) {
  const pg::OpenRelation view(oid, NoLock);
  if (view->trigdesc != nullptr) return "It has a trigger.";
  if (view->rd_rules->numLocks > 1) return "It has a rule.";
  if (RelationHasCheckOption(view.get())) return "It has a check option.";
  if (view->rd_att->constr != nullptr && view->rd_att->constr->num_defval > 0)
    return "It has a column default.";
  return may_be_written_by_others(oid) ? "Another role may insert, update or delete through it." : "";
}

bool asks_about_session(Oid oid) {
  const pg::CatalogRow<FormData_pg_proc> function(PROCOID, oid);
  if (!function || function->provolatile == PROVOLATILE_IMMUTABLE) return false;
  // Nothing says what such a function looks at.
  if (oid >= FirstNormalObjectId) return function->prolang != ClanguageId;
  static const std::set<std::string_view> kNames{
      "current_setting",  "current_user",     "session_user",   "system_user",
      "getpgusername",    "pg_has_role",      "current_schema", "current_schemas",
      "inet_client_addr", "inet_client_port", "pg_backend_pid", "row_security_active"};
  const std::string_view name = NameStr(function->proname);
  return kNames.contains(name) || name.ends_with("_privilege") || name.ends_with("_is_visible");
}

std::string why_reader_matters(Node* node) {
  if (IsA(node, SQLValueFunction) && castNode(SQLValueFunction, node)->type == NAMEOID &&
      castNode(SQLValueFunction, node)->op != SVFOP_CURRENT_CATALOG)
    return "It uses the current user or schema.";
  const Oid function = IsA(node, FuncExpr) ? castNode(FuncExpr, node)->funcid
                       : IsA(node, OpExpr) ? PG(get_opcode(castNode(OpExpr, node)->opno))
                                           : InvalidOid;
  if (function == InvalidOid || !asks_about_session(function)) return "";
  return format("It calls {}, which is not IMMUTABLE.", PG(format_procedure(function)));
}

std::string why_reader_matters(Oid oid, std::set<Oid>& seen) {
  if (!seen.insert(oid).second) return "";
  PG(check_stack_depth());
  const pg::OpenRelation view(oid, AccessShareLock);
  if (RelationHasSecurityInvoker(view.get()))
    return format("{} is a security_invoker view.", pg::relation_name(oid));
  std::string why;
  pg::walk(pg::node(stored_query(oid)), [&](Node* node, int) {
    if (why.empty()) why = why_reader_matters(node);
    for (const RangeTblEntry* entry :
         pg::items<RangeTblEntry>(IsA(node, Query) ? castNode(Query, node)->rtable : NIL)) {
      if (!why.empty() || entry->rtekind != RTE_RELATION) continue;
      if (PG(get_rel_relkind(entry->relid)) == RELKIND_VIEW) {
        why = why_reader_matters(entry->relid, seen);
      } else if (PG(check_enable_rls(entry->relid, view->rd_rel->relowner, true)) == RLS_ENABLED) {
        why = format("Row security applies to {}.", pg::relation_name(entry->relid));
      }
    }
    return why.empty();
  });
  return why;
}

}  // namespace

void require_table_can_replace(Oid view) {
  const std::string name = pg::relation_name(view);
  if (const std::string why = why_written_through(view); !why.empty()) {
    throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED,
                    format("cannot convert {} because it is written through", name), why,
                    "A stream table takes no writes. Remove that if nothing uses it, or keep the view.");
  }
  std::set<Oid> seen;
  if (const std::string why = why_reader_matters(view, seen); !why.empty()) {
    throw pg::Error(
        ERRCODE_FEATURE_NOT_SUPPORTED,
        format("cannot convert {} because its rows can depend on who reads it", name), why,
        "A stream table holds its owner's rows. Create one for the part that is the same for everyone, "
        "and have the view select from it.");
  }
}

}  // namespace pg_trickle::api
