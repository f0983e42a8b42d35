#include "pg_trickle/matching/search.hpp"

#include "pg_trickle/matching/guards.hpp"
#include "pg_trickle/matching/replacement.hpp"

namespace pg_trickle::matching {
namespace {

// Outermost first. `visit` may change a level in place. A recursive query must keep its form.
void for_each_level(Query* level, const std::function<void(Query*)>& visit) {
  PG(check_stack_depth());
  visit(level);
  for (Query* sublevel : sublevels(level)) {
    if (std::ranges::none_of(pg::items<CommonTableExpr>(level->cteList), [&](const CommonTableExpr* cte) {
          return cte->cterecursive && cte->ctequery == pg::node(sublevel);
        }))
      for_each_level(sublevel, visit);
  }
}

Query* as_join(Query* level) { return level->setOperations != nullptr ? around_set_operation(level) : level; }

bool only_selects(const Query& query) {
  const RangeTblEntry* table = llast_node(RangeTblEntry, query.rtable);
  return IsA(linitial(query.jointree->fromlist), RangeTblRef) && query.jointree->quals == nullptr &&
         table->securityQuals == NIL && !pg::is_aggregated(query) && !query.hasWindowFuncs &&
         !query.hasTargetSRFs && query.distinctClause == NIL && !pg::is_limited(query) &&
         query.cteList == NIL && !PG(checkExprHasSubLink(pg::node(query.targetList)));
}

// Before 18, the planner takes a key that a condition has fixed for constant, though grouping sets make it
// NULL. It then sorts wrongly, under some plans. Ours must not be among them, so each key gets a COALESCE.
void hide_keys_of_sets(Query* level) {
  // These can only refer to a key that is a plain column.
  const auto needs_columns = [](Node* node, int) {
    return IsA(node, SubLink) || (IsA(node, Aggref) && castNode(Aggref, node)->aggdirectargs != NIL);
  };
  if (level->groupingSets == NIL || level->hasTargetSRFs ||
      pg::contains(pg::node(level->targetList), needs_columns) ||
      pg::contains(level->havingQual, needs_columns))
    return;
  const List* keys = PG(get_sortgrouplist_exprs(level->groupClause, level->targetList));
  const std::function<Node*(Node*)> hidden = [&](Node* node) {
    if (node == nullptr || IsA(node, Aggref) || IsA(node, Const)) return node;
    if (!PG(list_member(keys, node))) return pg::replace_children(node, hidden);
    CoalesceExpr* same = PG(makeNode(CoalesceExpr));
    same->coalescetype = PG(exprType(node));
    same->coalescecollid = PG(exprCollation(node));
    same->args = pg::list_of<Node>({node});
    return pg::node(same);
  };
  level->havingQual = hidden(level->havingQual);
  level->targetList = castNode(List, hidden(pg::node(level->targetList)));
}

}  // namespace

bool only_reads(Query* statement) {
  return statement->commandType == CMD_SELECT && !statement->hasModifyingCTE && statement->rowMarks == NIL &&
         std::ranges::all_of(sublevels(statement), only_reads);
}

Search::Candidate::Candidate(Query* query, bool is_cursor) : level(as_join(query)), tables(tables_in(query)) {
  if (is_cursor && !pg::is_aggregated(*query) && query->distinctClause == NIL && !query->hasWindowFuncs)
    obstacle = {Obstacle::Cursor};
  if (!tables.empty() && PG(contain_volatile_functions(pg::node(query)))) obstacle = {Obstacle::Volatile};
}

// The values that the level takes from outside become keys, as they did for the table's query.
Match Search::Candidate::match_with_keys(const Form& form) const {
  lifting::Keyed keyed = lifting::keyed(level.query, form.level.query);
  if (keyed.query == nullptr) return {};
  normalize(keyed.query, Barriers::Ignored);
  Match found = match(Level(as_join(keyed.query)), form, true);
  if (found.replacement == nullptr) return found;
  if (!only_selects(*found.replacement)) return {.turns_on_constants = found.turns_on_constants};
  if (!order_guards(keyed, level.query, *found.replacement)) return {.obstacle = {Obstacle::Guards}};
  // As in any replacement, the levels above must not see another key's rows.
  std::vector<Node*> early;
  std::vector<Node*> late;
  for (Node* condition : pg::items(keyed.conditions))
    (PG(checkExprHasSubLink(condition)) ? late : early).push_back(condition);
  keyed.conditions = pg::list_of(late);
  if (List* tests = pg::list_of(early))
    keyed.security_conditions = PG(lappend(keyed.security_conditions, make_ands_explicit(tests)));
  found.replacement = lifting::reading(keyed, found.replacement);
  if (!keyed.outer_columns.empty() || !late.empty()) keep_apart(found.replacement);
  return found;
}

Match Search::Candidate::match_with(const StoredQuery& table) {
  Match best;
  if (std::ranges::none_of(table.sources, [&](Oid source) { return tables.contains(source); })) return best;
  if (obstacle) return {.obstacle = obstacle};
  for (const Form& form : table.forms) {
    if (best.replacement == nullptr) best.consider(match(level, form));
  }
  // With keys, the table may also answer the subqueries that this has left to their sources.
  const bool is_whole = best.replacement != nullptr && tables_in(best.replacement).size() == 1;
  if (is_whole || !std::ranges::includes(table.sources, tables)) return best;
  Match keyed;
  for (const Form& form : table.forms) {
    if (keyed.replacement == nullptr) keyed.consider(match_with_keys(form));
  }
  if (keyed.replacement != nullptr) best.replacement = nullptr;
  best.consider(keyed);
  return best;
}

Search::Search(Query* statement, bool is_cursor) : statement_(pg::copy(statement)), is_cursor_(is_cursor) {
  normalize(statement_, Barriers::Kept);
}

Match Search::best_for(const StoredQuery& table) {
  if (candidates_.empty()) {
    for_each_level(statement_,
                   [&](Query* level) { candidates_.emplace_back(level, is_cursor_ && level == statement_); });
  }
  Match best;
  for (Candidate& candidate : candidates_) {
    best.consider(candidate.match_with(table));
    if (best.replacement != nullptr) break;
  }
  return best;
}

Search::Rewritten Search::rewritten(const std::vector<std::shared_ptr<const StoredQuery>>& tables) const {
  Rewritten result{pg::copy(statement_), {}};
  for_each_level(result.statement, [&](Query* level) {
    // What one table leaves of a join, another may answer.
    std::optional<Candidate> candidate;
    for (const auto& table : tables) {
      if (!candidate) candidate.emplace(level, is_cursor_ && level == result.statement);
      Query* replacement = candidate->match_with(*table).replacement;
      if (replacement == nullptr) continue;
      // The planner changes its input, so no two parts of that may share a node.
      *level = *pg::copy(replacement);
      candidate.reset();
      if (std::ranges::count(result.tables, table->table) == 0) result.tables.push_back(table->table);
    }
  });
  // The client is told where each column comes from.
  const auto outputs = pg::items<TargetEntry>(statement_->targetList);
  for (TargetEntry* output : pg::items<TargetEntry>(result.statement->targetList)) {
    if (output->resjunk) continue;
    output->resname = outputs[output->resno - 1]->resname;
    output->resorigtbl = outputs[output->resno - 1]->resorigtbl;
    output->resorigcol = outputs[output->resno - 1]->resorigcol;
  }
  const std::function<void(Query*)> restore = [&](Query* level) {
    std::ranges::for_each(sublevels(level), restore);
    hide_keys_of_sets(level);
    PG(pg::compat::restore_group_entry(level));
  };
  restore(result.statement);
  return result;
}

}  // namespace pg_trickle::matching
