#include "pg_trickle/lifting/keyed.hpp"

#include "columns.hpp"
#include "lifter.hpp"
#include "pg_trickle/lifting/aggregates.hpp"

namespace pg_trickle::lifting {
namespace {

// A copy of the tree. `replacement` is also told how many levels of queries lie above the node.
Node* replaced_at_depth(Node* node, int depth, const std::function<Node*(Node*, int)>& replacement) {
  if (Node* result = replacement(node, depth)) return result;
  return pg::replace_children(node, [&](Node* child) {
    return replaced_at_depth(child, depth + (IsA(child, Query) ? 1 : 0), replacement);
  });
}

// Parameters mean the same at every depth, so they stand in for the columns of outer levels. Theirs are the
// negative numbers.
Query* with_parameters_for_outer_columns(Query* level, std::vector<Var*>& columns) {
  const auto parameter_for = [&](Node* node, int depth) -> Node* {
    if (!IsA(node, Var) || static_cast<int>(castNode(Var, node)->varlevelsup) <= depth) return nullptr;
    Var* column = pg::copy(castNode(Var, node));
    column->varlevelsup -= depth;
    auto found = std::ranges::find_if(columns, [&](Var* other) { return PG(equal(other, column)); });
    if (found == columns.end()) found = columns.insert(found, column);
    Param* parameter = PG(makeNode(Param));
    parameter->paramkind = PARAM_EXTERN;
    parameter->paramid = static_cast<int>(columns.begin() - found) - 1;
    parameter->paramtype = column->vartype;
    parameter->paramtypmod = column->vartypmod;
    parameter->paramcollid = column->varcollid;
    return pg::node(parameter);
  };
  return castNode(Query, replaced_at_depth(pg::node(pg::copy(level)), 0, parameter_for));
}

Query* with_outer_columns(Query* query, const std::vector<Var*>& columns) {
  const auto column_for = [&](Node* node, int depth) -> Node* {
    if (!IsA(node, Param) || castNode(Param, node)->paramid >= 0) return nullptr;
    Var* column = pg::copy(columns.at(-castNode(Param, node)->paramid - 1));
    column->varlevelsup += depth;
    return pg::node(column);
  };
  return castNode(Query, replaced_at_depth(pg::node(query), 0, column_for));
}

bool needs_outer_level(Node* node, int depth) {
  const auto is_outer = [&](Index levels) { return static_cast<int>(levels) > depth; };
  if (IsA(node, Aggref)) return is_outer(castNode(Aggref, node)->agglevelsup);
  if (IsA(node, GroupingFunc)) return is_outer(castNode(GroupingFunc, node)->agglevelsup);
  return IsA(node, Query) &&
         std::ranges::any_of(pg::items<RangeTblEntry>(castNode(Query, node)->rtable), [&](auto* entry) {
           return entry->rtekind == RTE_CTE && is_outer(entry->ctelevelsup);
         });
}

// Two copies of such a query might not choose alike.
bool makes_a_choice(Node* node, int /*depth*/) {
  const Query* query = IsA(node, Query) ? castNode(Query, node) : nullptr;
  return query != nullptr && (pg::is_limited(*query) || query->hasDistinctOn || query->hasWindowFuncs);
}

// Each reference to a WITH query may be tied to a different anchor, so it gets a copy of its own.
void inline_open_ctes(Query* level, const Openness& openness) {
  for (CommonTableExpr* cte : pg::items<CommonTableExpr>(level->cteList)) {
    auto* body = castNode(Query, cte->ctequery);
    if (cte->cterecursive || !openness.is_open(body) ||
        (cte->cterefcount > 1 && pg::contains(cte->ctequery, makes_a_choice)))
      continue;
    level->cteList = PG(list_delete_ptr(level->cteList, cte));
    pg::walk(pg::node(level), [&](Node* node, int depth) {
      for (auto* entry : pg::items<RangeTblEntry>(IsA(node, Query) ? castNode(Query, node)->rtable : NIL)) {
        if (entry->rtekind != RTE_CTE || static_cast<int>(entry->ctelevelsup) != depth ||
            std::strcmp(entry->ctename, cte->ctename) != 0)
          continue;
        Query* copy = pg::copy(body);
        PG(IncrementVarSublevelsUp(pg::node(copy), depth, 1));
        Alias* names = entry->eref;
        *entry = *entry_for(copy);
        entry->eref = names;
      }
      return true;
    });
  }
}

bool counts_rows(const Aggref* call) {
  return call->aggfnoid == F_COUNT_ || call->aggfnoid == F_COUNT_ANY || call->aggfnoid == F_REGR_COUNT;
}

// Whether its reader can compute what the level gives for a key that has no rows.
bool has_known_empty_row(Query* level) {
  return level->hasAggs && level->windowClause == NIL && level->distinctClause == NIL &&
         is_portable(pg::node(level->targetList)) && is_portable(level->havingQual);
}

Node* or_zero(Node* count) {
  CoalesceExpr* result = PG(makeNode(CoalesceExpr));
  result->coalescetype = INT8OID;
  Const* zero =
      PG(makeConst(INT8OID, -1, InvalidOid, sizeof(int64), Int64GetDatum(0), false, FLOAT8PASSBYVAL));
  result->args = pg::list_of<Node>({count, pg::node(zero)});
  return pg::node(result);
}

// (SELECT aggregate)
Node* as_subquery(Aggref* call) {
  return pg::call([&] {
    Query* query = makeNode(Query);
    query->commandType = CMD_SELECT;
    query->canSetTag = query->hasAggs = true;
    query->jointree = makeFromExpr(NIL, nullptr);
    query->targetList = lappend(NIL, makeTargetEntry(&call->xpr, 1, pstrdup("value"), false));
    query->hasSubLinks = checkExprHasSubLink(pg::node(call));
    SubLink* link = makeNode(SubLink);
    link->subLinkType = EXPR_SUBLINK;
    link->subselect = pg::node(query);
    return pg::node(link);
  });
}

// For an expression over the columns of `query`, whose row may be missing.
Node* with_empty_values(Query* query, Node* expression) {
  return replaced(expression, [&](Node* node) -> Node* {
    if (!IsA(node, Var)) return nullptr;
    Expr* value = list_nth_node(TargetEntry, query->targetList, castNode(Var, node)->varattno - 1)->expr;
    if (!IsA(value, Aggref)) return node;
    const Aggref* call = castNode(Aggref, value);
    if (counts_rows(call)) return or_zero(node);
    // Every other built-in aggregate of no rows is NULL.
    if (call->aggfnoid < FirstNormalObjectId && call->aggkind != AGGKIND_HYPOTHETICAL) return node;
    // A NULL in its own column may be its value for some rows.
    Var* rows = expose(query, pg::node(aggregate_of(F_COUNT_, nullptr, nullptr)));
    auto* choice = castNode(CaseExpr, PG(pg::unless_null(lappend(NIL, rows), node)));
    choice->defresult = reinterpret_cast<Expr*>(as_subquery(over_no_rows(call)));
    return pg::node(choice);
  });
}

bool reads_clock(Node* node, int /*depth*/) {
  return IsA(node, SQLValueFunction) || (IsA(node, FuncExpr) && castNode(FuncExpr, node)->funcid == F_NOW);
}

// Whether the reader should compute it, rather than the table store it.
bool is_left_to_reader(const Query* query, Node* expression) {
  return query->distinctClause == NIL && is_portable(expression) &&
         (is_value(expression) || pg::lacks_collation(expression) ||
          outside_value_in(expression) != nullptr || pg::contains(expression, reads_clock));
}

bool refers_to(List* clauses, const TargetEntry& entry) {
  return entry.ressortgroupref != 0 &&
         PG(get_sortgroupref_clause_noerr(entry.ressortgroupref, clauses)) != nullptr;
}

void drop_unused_junk(Query* query) {
  std::vector<List*> clauses = {query->groupClause, query->distinctClause, query->sortClause};
  for (const WindowClause* window : pg::items<WindowClause>(query->windowClause))
    clauses.insert(clauses.end(), {window->partitionClause, window->orderClause});
  std::vector<TargetEntry*> kept;
  for (TargetEntry* entry : pg::items<TargetEntry>(query->targetList)) {
    if (std::ranges::none_of(clauses, [&](List* list) { return refers_to(list, *entry); }))
      entry->ressortgroupref = 0;
    if (entry->resjunk && entry->ressortgroupref == 0) continue;
    kept.push_back(entry);
    entry->resno = static_cast<AttrNumber>(kept.size());
  }
  query->targetList = pg::list_of(kept);
}

// Moves the order and the limit to a new query, whose target list still has the expressions of `query`.
Query* take_reader(Query* query) {
  Query* reader = PG(makeNode(Query));
  reader->commandType = CMD_SELECT;
  reader->canSetTag = true;
  reader->jointree = PG(makeFromExpr(NIL, nullptr));
  reader->sortClause = pg::copy(query->sortClause);
  if (!query->hasDistinctOn) query->sortClause = NIL;
  std::swap(reader->limitCount, query->limitCount);
  std::swap(reader->limitOffset, query->limitOffset);
  std::swap(reader->limitOption, query->limitOption);
  for (TargetEntry* entry : pg::items<TargetEntry>(query->targetList)) {
    if (!entry->resjunk || refers_to(reader->sortClause, *entry)) {
      TargetEntry* copy = PG(flatCopyTargetEntry(entry));
      copy->resno = static_cast<AttrNumber>(list_length(reader->targetList) + 1);
      reader->targetList = PG(lappend(reader->targetList, copy));
    }
    // Only what is exposed again will be stored, and the keys come first.
    entry->resjunk = query->setOperations == nullptr;
  }
  return reader;
}

void connect_reader(Keyed& keyed) {
  Query* query = keyed.query;
  for (TargetEntry* entry : pg::items<TargetEntry>(keyed.reader->targetList)) {
    Node* value = pg::node(entry->expr);
    if (keyed.gives_one_row) {
      value = over_columns(query, value);
      value = with_empty_values(query, value);
    } else {
      value = is_left_to_reader(query, value) ? over_columns(query, value) : pg::node(expose(query, value));
    }
    entry->expr = reinterpret_cast<Expr*>(value);
  }
  if (keyed.gives_one_row) {
    Node* having = over_columns(query, std::exchange(query->havingQual, nullptr));
    keyed.reader->jointree->quals = with_empty_values(query, having);
  }
  for (SortGroupClause* clause : pg::items<SortGroupClause>(keyed.reader->sortClause)) {
    Node* value = PG(get_sortgroupclause_expr(clause, keyed.reader->targetList));
    if (!IsA(value, Var)) break;
    keyed.order.push_back(castNode(Var, value)->varattno);
  }
}

bool has_entry(Query* query, const std::function<bool(const RangeTblEntry*)>& test) {
  return std::ranges::any_of(queries_in(pg::node(query)), [&](const Query* level) {
    return std::ranges::any_of(pg::items<RangeTblEntry>(level->rtable), test);
  });
}

// A policy may have been tied to any key. So if the query hides rows at all, the keys come before everything.
void sort_conditions(Keyed& keyed, const std::vector<Node*>& lifted, const Lifter& lifter, bool hides_rows) {
  std::vector<Node*> keys;
  std::vector<AttrNumber> compared;
  for (Node* condition : lifted) {
    const auto equality = as_equality(condition);
    const bool is_key = equality && IsA(equality->key, Var);
    for (const Var* column : pg::items<Var>(PG(pull_var_clause(condition, 0))))
      (is_key ? keyed.keys : compared).push_back(column->varattno);
    if (is_key && hides_rows) {
      keys.push_back(condition);
    } else {
      List*& list = lifter.is_secure(condition) ? keyed.security_conditions : keyed.conditions;
      list = PG(lappend(list, condition));
    }
  }
  if (Node* all = pg::conjunction_of(keys))
    keyed.security_conditions = PG(lcons(all, keyed.security_conditions));
  keyed.compared = compared;
}

// (SELECT) LEFT JOIN (rows) ON true
void pad_with_one_row(Query* reader, Query* rows) {
  constexpr int kRows = 1;
  constexpr int kOneRow = 2;
  constexpr int kJoin = 3;
  RangeTblEntry* one_row = PG(makeNode(RangeTblEntry));
  one_row->rtekind = RTE_RESULT;
  one_row->eref = PG(makeAlias("*RESULT*", NIL));
  RangeTblEntry* joined = pg::copy(one_row);
  joined->rtekind = RTE_JOIN;
  joined->jointype = JOIN_LEFT;
  reader->rtable = pg::list_of<RangeTblEntry>({entry_for(rows), one_row, joined});
  JoinExpr* join = PG(makeNode(JoinExpr));
  join->jointype = JOIN_LEFT;
  join->rtindex = kJoin;
  join->larg = pg::reference_to(kOneRow);
  join->rarg = pg::reference_to(kRows);
  reader->jointree->fromlist = pg::list_of<JoinExpr>({join});
  for (Node* tree : {pg::node(reader->targetList), reader->jointree->quals}) {
    for (Var* column : pg::items<Var>(PG(pull_var_clause(tree, 0))))
      PG(pg::compat::mark_nullable(column, kJoin));
  }
}

// Readers count on the order of a sorted view, though they do not ask for it.
bool inherits_order(const Query* level) {
  const Query* subquery = level->sortClause == NIL ? only_subquery(level) : nullptr;
  return subquery != nullptr && (subquery->sortClause != NIL || inherits_order(subquery));
}

bool has_subquery(Node* tree) {
  return pg::contains(tree, [](Node* node, int) { return IsA(node, SubLink); });
}

}  // namespace

Query* only_subquery(const Query* level) {
  const std::vector<int> entries = entries_in(pg::node(level->jointree));
  const RangeTblEntry* entry = entries.size() == 1 ? rt_fetch(entries[0], level->rtable) : nullptr;
  return entry != nullptr && entry->rtekind == RTE_SUBQUERY ? entry->subquery : nullptr;
}

bool only_picks_columns(Query* level) {
  return !pg::is_aggregated(*level) && level->distinctClause == NIL && level->windowClause == NIL &&
         std::ranges::none_of(qualifications_of(level), [](Node** place) { return *place != nullptr; }) &&
         std::ranges::all_of(outputs_of(level),
                             [](const TargetEntry* entry) { return IsA(entry->expr, Var); });
}

Keyed keyed(Query* level, Query* stored) {
  if (inherits_order(level) || !is_portable(level->limitCount) || !is_portable(level->limitOffset) ||
      pg::contains(pg::node(level), needs_outer_level))
    return {};
  Keyed result;
  Query* query = result.query = with_parameters_for_outer_columns(level, result.outer_columns);
  const Openness openness(stored);
  pg::walk(pg::node(query), [&](Node* node, int) {
    if (IsA(node, Query)) inline_open_ctes(castNode(Query, node), openness);
    return true;
  });
  const auto has_policy = [](const RangeTblEntry* entry) { return entry->securityQuals != NIL; };
  const bool hides_rows = has_entry(
      query, [&](const RangeTblEntry* entry) { return has_policy(entry) || entry->security_barrier; });

  result.reader = take_reader(query);
  const bool one_row = gives_one_row(query);
  Lifter lifter(openness);
  const std::vector<Node*> lifted = lifter.lift(query, one_row && !has_known_empty_row(query));
  result.gives_one_row = one_row && !lifted.empty();
  sort_conditions(result, lifted, lifter, hides_rows);
  connect_reader(result);
  // They tell the table's rows apart, and let it answer more.
  for (SortGroupClause* group : pg::items<SortGroupClause>(stored == nullptr ? query->groupClause : NIL))
    expose(query, PG(get_sortgroupclause_expr(group, query->targetList)));
  drop_unused_junk(query);

  Node* obstacle = outside_value_in(pg::node(query));
  if (obstacle != nullptr || has_entry(query, has_policy)) return {.obstacle = obstacle};
  return result;
}

Query* reading(const Keyed& keyed, Query* rows) {
  Query* scan = pg::copy(rows);
  Assert(list_length(scan->jointree->fromlist) == 1 && !pg::is_aggregated(*scan) && !pg::is_limited(*scan));
  RangeTblEntry* table =
      rt_fetch(linitial_node(RangeTblRef, scan->jointree->fromlist)->rtindex, scan->rtable);
  for (Node* condition : pg::items(keyed.security_conditions)) {
    Node* on_table = replaced(condition, [&](Node* node) -> Node* {
      if (!IsA(node, Var)) return nullptr;
      return pg::node(pg::copy(outputs_of(scan).at(castNode(Var, node)->varattno - 1)->expr));
    });
    table->securityQuals = PG(lappend(table->securityQuals, on_table));
    scan->hasSubLinks = scan->hasSubLinks || has_subquery(on_table);
  }
  Query* filtered = select_from(scan);
  filtered->jointree->quals = pg::conjunction_of(pg::items(pg::copy(keyed.conditions)));
  filtered->hasSubLinks = has_subquery(filtered->jointree->quals);

  Query* reader = pg::copy(keyed.reader);
  reader->hasSubLinks = has_subquery(pg::node(reader));
  if (keyed.gives_one_row) {
    pad_with_one_row(reader, filtered);
  } else {
    reader->rtable = filtered->rtable;
    reader->jointree = filtered->jointree;
    reader->hasSubLinks = reader->hasSubLinks || filtered->hasSubLinks;
  }
  return with_outer_columns(reader, keyed.outer_columns);
}

}  // namespace pg_trickle::lifting
