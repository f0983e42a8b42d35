#include "pg_trickle/analyze/analyze.hpp"

#include "pg_trickle/analyze/rewrite.hpp"
#include "pg_trickle/analyze/translator.hpp"
#include "pg_trickle/delta/keys.hpp"
#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::analyze {
namespace {

// Deltas name the tables under a view directly, and see rows that the view would hide.
bool may_read_directly(Query* reader, RangeTblEntry* entry) {
  const Oid user = GetUserId();
  if (!PG(pg::compat::may_use_schema(get_rel_namespace(entry->relid), user)) ||
      PG(check_enable_rls(entry->relid, user, true)) == RLS_ENABLED) {
    return false;
  }
  if (PG(pg_class_aclcheck(entry->relid, user, ACL_SELECT)) == ACLCHECK_OK) return true;
  return PG(pg_attribute_aclcheck_all(entry->relid, user, ACL_SELECT, ACLMASK_ANY)) == ACLCHECK_OK &&
         std::ranges::all_of(columns_read(reader, entry), [&](int attnum) {
           return PG(pg_attribute_aclcheck(entry->relid, static_cast<AttrNumber>(attnum), user,
                                           ACL_SELECT)) == ACLCHECK_OK;
         });
}

// Other extensions' hooks expect a running statement. They see the refresh's own when it runs.
void check_privileges(Query* query) {
  struct Unhooked {
    ExecutorCheckPerms_hook_type hook = std::exchange(ExecutorCheckPerms_hook, nullptr);
    ~Unhooked() { ExecutorCheckPerms_hook = hook; }
  } const unhooked;
  PG(pg::compat::check_privileges(query));
}

// Checks the user's privileges, and says why the sources' rows must not be captured for this user, if so.
delta::Reason why_hidden(Query* query) {
  delta::Reason why;
  pg::walk(pg::node(query), [&](Node* node, int) {
    if (IsA(node, Query)) check_privileges(castNode(Query, node));
    for (const RangeTblEntry* entry : range_table(node)) {
      if (entry->securityQuals != NIL)
        why = {"row security on " + pg::relation_name(entry->relid), delta::Reason::RowSecurity};
    }
    return true;
  });
  for_each_table(query, [&](Query* reader, RangeTblEntry* entry) {
    if (why.empty() && !may_read_directly(reader, entry)) {
      why.words = fmt::format("a view over {}, which the owner may not read in full",
                              pg::relation_name(entry->relid));
    }
  });
  return why;
}

// The server hashes a `name` by its bytes whatever its collation, so hashing would part equal values.
bool is_unhashable(Node* node, int /*depth*/) {
  if (!IsA(node, Var) && !IsA(node, CollateExpr) && !IsA(node, FuncExpr)) return false;
  const Oid collation = PG(exprCollation(node));
  return collation != InvalidOid && !PG(get_collation_isdeterministic(collation)) &&
         PG(getBaseType(exprType(node))) == NAMEOID;
}

bool is_text_search(Node* node) {
  if (IsA(node, OpExpr)) {
    const Oid function = PG(get_opcode(castNode(OpExpr, node)->opno));
    return function == F_TS_MATCH_TT || function == F_TS_MATCH_TQ;
  }
  const FuncExpr* call = IsA(node, FuncExpr) ? castNode(FuncExpr, node) : nullptr;
  return call != nullptr && (call->funcresulttype == TSVECTOROID || call->funcresulttype == TSQUERYOID ||
                             is_unaccent(call->funcid) ||
                             (is_builtin(call->funcid) && function_name(call->funcid).starts_with("ts_")));
}

void inspect(Query* query, Analysis& analysis) {
  analysis.ordered = query->sortClause != NIL && query->limitCount == nullptr &&
                     query->limitOffset == nullptr && !query->hasDistinctOn;
  bool searches_text = false;
  pg::walk(pg::node(query), [&](Node* node, int) {
    if (IsA(node, Var) && castNode(Var, node)->varattno == 0) {
      analysis.implicit.add_type(castNode(Var, node)->vartype);
    }
    if (IsA(node, FuncExpr) && is_builtin(castNode(FuncExpr, node)->funcid) &&
        function_name(castNode(FuncExpr, node)->funcid).starts_with("enum_"))
      analysis.implicit.add_label_count(PG(exprType(pg::items(castNode(FuncExpr, node)->args)[0])));
    searches_text = searches_text || is_text_search(node);
    const Query* nested = IsA(node, Query) ? castNode(Query, node) : nullptr;
    analysis.order_dependent =
        analysis.order_dependent || (IsA(node, Aggref) && !ignores_row_order(*castNode(Aggref, node))) ||
        (IsA(node, SubLink) && castNode(SubLink, node)->subLinkType == ARRAY_SUBLINK) ||
        (nested != nullptr && (nested->hasWindowFuncs || nested->hasDistinctOn ||
                               nested->limitCount != nullptr || nested->limitOffset != nullptr));
    return true;
  });
  if (searches_text) analysis.implicit.add_text_search();
}

// In the words of CREATE TABLE AS.
void require_collations(const Query* query) {
  for (const TargetEntry* output : pg::items<TargetEntry>(query->targetList)) {
    Node* value = pg::node(output->expr);
    if (output->resjunk || !pg::lacks_collation(value)) continue;
    throw pg::Error(ERRCODE_INDETERMINATE_COLLATION,
                    fmt::format("no collation was derived for column \"{}\" with collatable type {}",
                                output->resname, PG(format_type_be(exprType(value)))),
                    "", "Use the COLLATE clause to set the collation explicitly.");
  }
}

}  // namespace

Analysis analyze(Oid view, const std::vector<std::string>& output_names, const std::string& whole) {
  const pg::OpenRelation relation(view, AccessShareLock);
  Query* query = pg::copy(PG(get_view_query(relation.get())));
  PG(AcquireRewriteLocks(query, true, false));
  return analyze(linitial_node(Query, PG(QueryRewrite(query))), select_from_view(view), output_names, whole);
}

Analysis analyze(Query* rewritten, const std::string& sql, const std::vector<std::string>& output_names,
                 const std::string& whole) {
  Assert(rewritten->commandType == CMD_SELECT);
  require_collations(rewritten);
  const pg::LocalSettings settings;
  pg::print_exactly(settings);
  Dependencies implicit;
  Query* query = with_functions_inlined(rewritten, implicit);
  const delta::Reason hidden = why_hidden(query);
  std::string why = hidden.words;
  const auto has_path = [](Node* node, int) {
    return IsA(node, CommonTableExpr) && (castNode(CommonTableExpr, node)->search_clause != nullptr ||
                                          castNode(CommonTableExpr, node)->cycle_clause != nullptr);
  };
  if (why.empty() && pg::contains(pg::node(query), has_path)) why = "a recursive CTE with SEARCH or CYCLE";
  if (why.empty()) why = lost_in_print(query);
  if (why.empty() && pg::contains(pg::node(query), is_unhashable))
    why = "a name under a nondeterministic collation";
  Analysis analysis;
  if (why.empty()) {
    try {
      analysis.plan = delta::plan(Translator(analysis).translate(simplified(query)), output_names);
    } catch (const Unsupported& construct) {
      why = construct.what();
    }
  }
  if (hidden.empty() && !whole.empty()) why = whole;
  if (!why.empty()) {
    const delta::Plan in_stages = std::exchange(analysis, {}).plan;
    analysis.plan = delta::plan(Translator(analysis).translate_whole(query, sql, why, hidden), output_names);
    if (!in_stages.stages.empty()) delta::borrow_key(in_stages.stages.back(), analysis.plan.stages.back());
  }
  analysis.implicit = std::move(implicit);
  inspect(query, analysis);
  return analysis;
}

std::string select_from_view(Oid view) {
  return fmt::format("SELECT query.* FROM {} query", pg::relation_name(view));
}

}  // namespace pg_trickle::analyze
