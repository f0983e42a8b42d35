#include "pg_trickle/matching/normal_form.hpp"

namespace pg_trickle::matching {
namespace {

void remove_join_aliases(Query* query) {
  const auto entries = pg::items<RangeTblEntry>(query->rtable);
  if (std::ranges::count(entries, RTE_JOIN, &RangeTblEntry::rtekind) == 0) return;
  const auto resolve = [&]<class T>(T*& tree) {
    tree = reinterpret_cast<T*>(PG(pg::compat::without_join_aliases(query, pg::node(tree))));
  };
  resolve(query->targetList);
  resolve(query->havingQual);
  resolve(query->jointree);
  for (RangeTblEntry* entry : entries) {
    if (!entry->lateral) continue;
    resolve(entry->subquery);
    resolve(entry->functions);
    resolve(entry->tablefunc);
    resolve(entry->values_lists);
  }
  for (RangeTblEntry* entry : entries) entry->joinaliasvars = NIL;
}

// Each as its entry and its number, which is 0 for the whole row.
using UsedColumns = std::set<std::pair<int, int>>;

UsedColumns columns_used(Node* tree) {
  UsedColumns used;
  pg::walk(tree, [&](Node* node, int depth) {
    const Var* column = IsA(node, Var) ? castNode(Var, node) : nullptr;
    if (column != nullptr && static_cast<int>(column->varlevelsup) == depth)
      used.emplace(column->varno, column->varattno);
    return true;
  });
  return used;
}

void blank_unused_outputs(Query* subquery, int entry, const UsedColumns& used) {
  if (subquery->setOperations != nullptr || used.contains({entry, 0})) return;
  for (TargetEntry* output : pg::items<TargetEntry>(subquery->targetList)) {
    Node* value = pg::node(output->expr);
    if (output->ressortgroupref != 0 || used.contains({entry, output->resno}) ||
        PG(expression_returns_set(value) || contain_volatile_functions(value)))
      continue;
    output->expr = &PG(makeNullConst(exprType(value), exprTypmod(value), exprCollation(value)))->xpr;
  }
}

// Grouping sets tell their keys apart by their expressions.
bool gives_distinct_keys(const Query& subquery, int entry, const Query& parent) {
  const UsedColumns used =
      columns_used(pg::node(PG(get_sortgrouplist_exprs(parent.groupClause, parent.targetList))));
  std::set<std::pair<int, int>> seen;
  return std::ranges::all_of(pg::items<TargetEntry>(subquery.targetList), [&](const TargetEntry* output) {
    const Var* column = IsA(output->expr, Var) ? castNode(Var, output->expr) : nullptr;
    return !used.contains({entry, output->resno}) || (column != nullptr && column->varlevelsup == 0 &&
                                                      seen.emplace(column->varno, column->varattno).second);
  });
}

bool only_joins(const Query& query) {
  return !pg::is_aggregated(query) && !query.hasWindowFuncs && !query.hasTargetSRFs &&
         query.setOperations == nullptr && query.distinctClause == NIL && query.sortClause == NIL &&
         !pg::is_limited(query) && query.cteList == NIL && query.jointree->fromlist != NIL;
}

// The places in a join tree that name an entry, and that no outer join pads with NULLs.
void add_unpadded(Node** place, std::vector<Node**>& found) {
  if (IsA(*place, RangeTblRef)) return found.push_back(place);
  if (IsA(*place, FromExpr)) {
    List* items = castNode(FromExpr, *place)->fromlist;
    for (int i = 0; i < list_length(items); ++i)
      add_unpadded(reinterpret_cast<Node**>(&list_nth_cell(items, i)->ptr_value), found);
    return;
  }
  JoinExpr* join = castNode(JoinExpr, *place);
  if (join->jointype == JOIN_INNER || join->jointype == JOIN_LEFT) add_unpadded(&join->larg, found);
  if (join->jointype == JOIN_INNER || join->jointype == JOIN_RIGHT) add_unpadded(&join->rarg, found);
}

Node* output_for(Var* column, replace_rte_variables_context* context) {
  const TargetEntry* output = get_tle_by_resno(static_cast<List*>(context->callback_arg), column->varattno);
  auto* value = static_cast<Node*>(copyObjectImpl(output->expr));
  if (column->varlevelsup > 0) IncrementVarSublevelsUp(value, static_cast<int>(column->varlevelsup), 0);
  return value;
}

void merge_subqueries(Query* query, const UsedColumns& used, Barriers barriers) {
  Node* from = pg::node(query->jointree);
  std::vector<Node**> places;
  add_unpadded(&from, places);
  std::map<int, List*> outputs;
  for (Node** place : places) {
    const int number = castNode(RangeTblRef, *place)->rtindex;
    const RangeTblEntry* entry = rt_fetch(number, query->rtable);
    Query* subquery = entry->subquery;
    if (entry->rtekind != RTE_SUBQUERY || entry->lateral || !only_joins(*subquery) ||
        used.contains({number, 0}) || (entry->security_barrier && barriers == Barriers::Kept) ||
        (query->groupingSets != NIL && !gives_distinct_keys(*subquery, number, *query)))
      continue;
    PG(OffsetVarNodes(pg::node(subquery), list_length(query->rtable), 0));
    PG(IncrementVarSublevelsUp(pg::node(subquery), -1, 1));
    list_nth_cell(query->rtable, number - 1)->ptr_value = unused_entry();
    PG(pg::compat::take_range_table(query, subquery));
    query->hasSubLinks = query->hasSubLinks || subquery->hasSubLinks;
    *place = pg::node(subquery->jointree);
    outputs[number] = subquery->targetList;
  }
  for (const auto& merged : outputs) {
    *query = *castNode(Query, PG(replace_rte_variables(pg::node(query), merged.first, 0, output_for,
                                                       merged.second, nullptr)));
  }
}

}  // namespace

void normalize(Query* query, Barriers barriers) {
  PG(check_stack_depth());
  PG(pg::compat::remove_group_entry(query));
  remove_join_aliases(query);
  const auto entries = pg::items<RangeTblEntry>(query->rtable);
  const bool has_subqueries = query->setOperations == nullptr &&
                              std::ranges::count(entries, RTE_SUBQUERY, &RangeTblEntry::rtekind) > 0;
  const UsedColumns used = has_subqueries ? columns_used(pg::node(query)) : UsedColumns{};
  for (int number = 1; has_subqueries && number <= std::ssize(entries); ++number) {
    if (entries[number - 1]->rtekind == RTE_SUBQUERY)
      blank_unused_outputs(entries[number - 1]->subquery, number, used);
  }
  for (Query* sublevel : sublevels(query)) normalize(sublevel, barriers);
  const bool is_distinct = query->distinctClause != NIL && !query->hasDistinctOn &&
                           !pg::is_aggregated(*query) && !query->hasWindowFuncs && !query->hasTargetSRFs;
  if ((!has_subqueries && !is_distinct) || PG(contain_volatile_functions(pg::node(query)))) return;
  if (has_subqueries) merge_subqueries(query, used, barriers);
  if (is_distinct) query->groupClause = std::exchange(query->distinctClause, NIL);
}

std::vector<Query*> sublevels(Query* level) {
  std::vector<Query*> found;
  if (!level->hasSubLinks && level->cteList == NIL) {
    for (const RangeTblEntry* entry : pg::items<RangeTblEntry>(level->rtable)) {
      if (entry->rtekind == RTE_SUBQUERY) found.push_back(entry->subquery);
    }
    return found;
  }
  pg::walk(pg::node(level), [&](Node* node, int depth) {
    if (depth > 0) found.push_back(castNode(Query, node));
    return depth == 0;
  });
  return found;
}

Query* around_set_operation(Query* level) {
  Query* inner = pg::copy(level);
  return pg::call([&] {
    Query* outer = makeNode(Query);
    outer->commandType = CMD_SELECT;
    outer->canSetTag = true;
    outer->hasSubLinks = inner->hasSubLinks;
    outer->sortClause = std::exchange(inner->sortClause, NIL);
    outer->limitCount = std::exchange(inner->limitCount, nullptr);
    outer->limitOffset = std::exchange(inner->limitOffset, nullptr);
    outer->limitOption = inner->limitOption;
    IncrementVarSublevelsUp(pg::node(inner), 1, 1);
    outer->rtable = lappend(NIL, addRangeTableEntryForSubquery(make_parsestate(nullptr), inner,
                                                               makeAlias("operation", NIL), false, true)
                                     ->p_rte);
    outer->jointree = makeFromExpr(lappend(NIL, pg::entry([] { return pg::reference_to(1); })), nullptr);
    for (int i = 0; i < list_length(inner->targetList); ++i) {
      TargetEntry* output = flatCopyTargetEntry(list_nth_node(TargetEntry, inner->targetList, i));
      output->expr = &makeVarFromTargetEntry(1, output)->xpr;
      outer->targetList = lappend(outer->targetList, output);
    }
    return outer;
  });
}

RangeTblEntry* unused_entry() {
  return pg::call([] {
    RangeTblEntry* entry = makeNode(RangeTblEntry);
    entry->rtekind = RTE_RESULT;
    entry->eref = makeAlias("*RESULT*", NIL);
    return entry;
  });
}

}  // namespace pg_trickle::matching
