// What a view can do and a table cannot.
#include "pg_trickle/api/conversion/checks.hpp"

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/api/lifecycle/define.hpp"
#include "pg_trickle/pg/names.hpp"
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

// How a query's rows reach the view's reader.
struct Route {
  std::vector<Query*> levels{};  // the queries around it, innermost last
  bool joined = false;
  bool lateral = false;
};

// A sort under a join is let pass if it is there to choose a row for each key.
bool shows_order(Query* query, Route route) {
  PG(check_stack_depth());
  const Node* count =
      query->limitCount != nullptr ? PG(strip_implicit_coercions(query->limitCount)) : nullptr;
  if (count != nullptr && IsA(count, Const) && query->limitOption != LIMIT_OPTION_WITH_TIES &&
      analyze::constant_integer(query->limitCount) == 1)
    return false;
  if (query->sortClause != NIL)
    return !(route.joined && (query->hasDistinctOn || (route.lateral && count != nullptr)));
  if (query->hasAggs && query->groupClause == NIL) return false;
  route.levels.push_back(query);
  const std::vector<Node*> from = pg::items(query->jointree->fromlist);
  route.joined = route.joined || from.size() > 1 || (!from.empty() && IsA(from[0], JoinExpr));
  return std::ranges::any_of(pg::items<RangeTblEntry>(query->rtable), [&](const RangeTblEntry* entry) {
    Route below = route;
    below.lateral = route.lateral || entry->lateral;
    if (entry->rtekind == RTE_SUBQUERY) return shows_order(entry->subquery, below);
    if (entry->rtekind == RTE_RELATION)
      return PG(get_rel_relkind(entry->relid)) == RELKIND_VIEW &&
             shows_order(stored_query(entry->relid), below);
    if (entry->rtekind != RTE_CTE || entry->self_reference) return false;
    below.levels.resize(below.levels.size() - entry->ctelevelsup);
    return std::ranges::any_of(pg::items<CommonTableExpr>(below.levels.back()->cteList),
                               [&](const auto* with) {
                                 return std::strcmp(with->ctename, entry->ctename) == 0 &&
                                        shows_order(castNode(Query, with->ctequery), below);
                               });
  });
}

}  // namespace

std::string accelerate_instead(Oid view) {
  return format("Keep the view, and have a stream table answer its queries: SELECT pgtrickle.accelerate({});",
                pg::quote_text("TABLE " + pg::relation_name(view)));
}

void require_table_can_replace(Oid view) {
  const std::string name = pg::relation_name(view);
  if (const std::string why = why_written_through(view); !why.empty()) {
    throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED,
                    format("cannot convert {} because it is written through", name), why,
                    "A stream table takes no writes. " + accelerate_instead(view));
  }
  require_same_for_all_readers(view);
  if (shows_order(stored_query(view), {})) {
    throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED,
                    format("cannot convert {} because its rows have an order", name),
                    "It, or a view or subquery under it, has an ORDER BY. A table has no order.",
                    accelerate_instead(view));
  }
}

void require_unpublished(Oid view) {
  const std::string publication = publication_of_new_tables(PG(get_rel_namespace(view)));
  if (publication.empty()) return;
  throw pg::Error(
      ERRCODE_FEATURE_NOT_SUPPORTED,
      format("cannot convert {} because publication {} would include it", pg::relation_name(view),
             publication),
      "A subscriber stops at the first change to a relation that is not a table there.",
      "Publish a list of tables instead, or create a stream table and give each subscriber a table for it.");
}

}  // namespace pg_trickle::api
