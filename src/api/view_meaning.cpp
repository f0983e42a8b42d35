#include "pg_trickle/api/view_meaning.hpp"

#include "pg_trickle/api/define.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/store.hpp"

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

// The relations with a rule that uses the view, which includes the views over it.
std::vector<Oid> relations_using(Oid view) {
  const pg::RunAs caller(GetUserId());
  std::vector<Oid> found;
  for (const auto& row : pg::select_latest(format(R"(
    SELECT DISTINCT ev_class FROM pg_depend JOIN pg_rewrite r ON r.oid = objid JOIN pg_class c ON c.oid = ev_class
    WHERE classid = 'pg_rewrite'::regclass AND refclassid = 'pg_class'::regclass AND refobjid = {0}
      AND ev_class <> {0} AND relkind <> 'm' AND relnamespace <> {1} ORDER BY 1)",
                                                  view, pg::store_schema())))
    found.push_back(static_cast<Oid>(std::stoul(row[0])));
  return found;
}

// The relation that the server passes a view's writes on to, if any.
Oid base_of(Oid view) {
  if (PG(get_rel_relkind(view)) != RELKIND_VIEW) return InvalidOid;
  Query* query = stored_query(view);
  if (PG(view_query_is_auto_updatable(query, false)) != nullptr) return InvalidOid;
  return rt_fetch(linitial_node(RangeTblRef, query->jointree->fromlist)->rtindex, query->rtable)->relid;
}

bool has_rule_that_writes(Oid oid, Oid view) {
  const pg::OpenRelation relation(oid, AccessShareLock);
  for (int i = 0; relation->rd_rules != nullptr && i < relation->rd_rules->numLocks; ++i) {
    for (const Query* action : pg::items<Query>(relation->rd_rules->rules[i]->actions)) {
      if (action->resultRelation != 0 && rt_fetch(action->resultRelation, action->rtable)->relid == view)
        return true;
    }
  }
  return false;
}

// The owner can write through any simple view, so only these signs tell that someone does. A trigger or
// rule of a view `above` need not write to the one below.
std::string why_written_through(Oid oid, bool above = false) {
  PG(check_stack_depth());
  const pg::OpenRelation view(oid, AccessShareLock);
  if (!above && view->trigdesc != nullptr) return "It has a trigger.";
  if (!above && view->rd_rules->numLocks > 1) return "It has a rule.";
  if (RelationHasCheckOption(view.get())) return "It has a check option.";
  if (view->rd_att->constr != nullptr && view->rd_att->constr->num_defval > 0)
    return "It has a column default.";
  if (may_be_written_by_others(oid)) return "Another role may insert, update or delete through it.";
  for (const Oid next : base_of(oid) != InvalidOid ? relations_using(oid) : std::vector<Oid>{}) {
    if (has_rule_that_writes(next, oid)) return format("A rule of {} writes to it.", pg::relation_name(next));
    if (base_of(next) != oid) continue;
    if (const std::string why = why_written_through(next, true); !why.empty())
      return format("View {} passes writes on to it. {}", pg::relation_name(next), why);
  }
  return "";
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
