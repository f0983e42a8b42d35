#include "columns.hpp"

#include "values.hpp"

namespace pg_trickle::lifting {
namespace {

char* name_for(const Query* level, Node* expression) {
  if (IsA(expression, Var)) {
    const Var* column = castNode(Var, expression);
    return PG(get_rte_attribute_name(rt_fetch(column->varno, level->rtable), column->varattno));
  }
  if (IsA(expression, Aggref)) return PG(get_func_name(castNode(Aggref, expression)->aggfnoid));
  if (IsA(expression, FuncExpr)) return PG(get_func_name(castNode(FuncExpr, expression)->funcid));
  return PG(pstrdup("value"));
}

TargetEntry* output_for(Query* level, Node* expression) {
  std::vector<TargetEntry*> entries = pg::items<TargetEntry>(level->targetList);
  auto found = std::ranges::find_if(entries, [&](TargetEntry* e) { return PG(equal(e->expr, expression)); });
  if (found != entries.end() && !(*found)->resjunk) return *found;
  if (found == entries.end()) {
    auto* copy = reinterpret_cast<Expr*>(pg::copy(expression));
    found = entries.insert(found, PG(makeTargetEntry(copy, 0, nullptr, true)));
  }
  TargetEntry* entry = *found;
  // Junk must come last.
  std::rotate(std::ranges::find_if(entries, &TargetEntry::resjunk), found, found + 1);
  entry->resjunk = false;
  if (entry->resname == nullptr) entry->resname = name_for(level, expression);
  for (size_t i = 0; i < entries.size(); ++i) entries[i]->resno = static_cast<AttrNumber>(i + 1);
  level->targetList = pg::list_of(entries);
  return entry;
}

SortGroupClause* clause_for(Query* level, TargetEntry* entry) {
  if (entry->ressortgroupref == 0) {
    for (const auto* other : pg::items<TargetEntry>(level->targetList))
      entry->ressortgroupref = std::max(entry->ressortgroupref, other->ressortgroupref);
    ++entry->ressortgroupref;
  }
  return grouping_for(pg::node(entry->expr), entry->ressortgroupref);
}

// Null unless it is a constant that is not NULL or negative.
const Const* count_in(Node* bound) {
  Node* value = PG(eval_const_expressions(nullptr, bound));
  const Const* count = IsA(value, Const) ? castNode(Const, value) : nullptr;
  constexpr int64 kLargest = PG_INT32_MAX / 2;
  return count != nullptr && !count->constisnull && DatumGetInt64(count->constvalue) >= 0 &&
                 DatumGetInt64(count->constvalue) <= kLargest
             ? count
             : nullptr;
}

// As the parser has it for an integer literal.
Node* compare_place(Var* place, const char* name, int64 bound) {
  return pg::call([&] {
    const Oid op =
        OpernameGetOprid(lappend(lappend(NIL, makeString(pstrdup("pg_catalog"))), makeString(pstrdup(name))),
                         INT8OID, INT4OID);
    Const* value = makeConst(INT4OID, -1, InvalidOid, sizeof(int32), Int32GetDatum(static_cast<int32>(bound)),
                             false, true);
    Expr* test = make_opclause(op, BOOLOID, false, &place->xpr, &value->xpr, InvalidOid, InvalidOid);
    set_opfuncid(castNode(OpExpr, test));
    return pg::node(test);
  });
}

}  // namespace

std::vector<TargetEntry*> outputs_of(const Query* level) {
  std::vector<TargetEntry*> entries = pg::items<TargetEntry>(level->targetList);
  std::erase_if(entries, [](const TargetEntry* entry) { return entry->resjunk; });
  return entries;
}

bool gives_one_row(const Query* level) {
  return pg::is_aggregated(*level) && level->groupClause == NIL && level->groupingSets == NIL;
}

bool is_among(List* clauses, const Query* level, Node* expression) {
  return std::ranges::any_of(pg::items<SortGroupClause>(clauses), [&](SortGroupClause* clause) {
    return PG(equal(get_sortgroupclause_expr(clause, level->targetList), expression)) &&
           clause->eqop == grouping_for(expression, 0)->eqop;
  });
}

bool is_common_key(const Query* level, Node* expression) {
  return (!pg::is_aggregated(*level) || is_among(level->groupClause, level, expression)) &&
         (level->distinctClause == NIL || is_among(level->distinctClause, level, expression)) &&
         std::ranges::all_of(pg::items<WindowClause>(level->windowClause), [&](WindowClause* window) {
           return is_among(window->partitionClause, level, expression);
         });
}

Var* expose(Query* level, Node* expression) {
  TargetEntry* entry = output_for(level, expression);
  return PG(makeVarFromTargetEntry(1, entry));
}

Var* add_key(Query* level, Node* key) {
  TargetEntry* entry = output_for(level, key);
  const auto add_to = [&](List*& clauses) {
    if (is_among(clauses, level, key)) return false;
    SortGroupClause* clause = clause_for(level, entry);
    clauses = PG(lcons(clause, list_copy(clauses)));
    return true;
  };
  if (pg::is_aggregated(*level)) add_to(level->groupClause);
  for (WindowClause* window : pg::items<WindowClause>(level->windowClause)) add_to(window->partitionClause);
  if (level->distinctClause != NIL && add_to(level->distinctClause) && level->hasDistinctOn &&
      level->sortClause != NIL) {
    // The order must begin as DISTINCT ON does.
    std::vector<SortGroupClause*> order = pg::items<SortGroupClause>(level->sortClause);
    std::erase_if(order, [&](auto* clause) { return clause->tleSortGroupRef == entry->ressortgroupref; });
    order.insert(order.begin(), clause_for(level, entry));
    level->sortClause = pg::list_of(order);
  }
  return PG(makeVarFromTargetEntry(1, entry));
}

Node* over_columns(Query* level, Node* expression) {
  return replaced(expression, [&](Node* node) {
    const bool is_column = IsA(node, Var) || IsA(node, Aggref) || IsA(node, WindowFunc) ||
                           IsA(node, GroupingFunc) || is_among(level->groupClause, level, node);
    return IsA(node, SubLink) ? node : is_column ? pg::node(expose(level, node)) : nullptr;
  });
}

Node* replaced(Node* expression, const std::function<Node*(Node*)>& replacement) {
  if (expression == nullptr) return nullptr;
  if (Node* result = replacement(expression)) return result;
  return pg::replace_children(expression, [&](Node* child) { return replaced(child, replacement); });
}

RangeTblEntry* entry_for(Query* subquery) {
  RangeTblEntry* entry = PG(makeNode(RangeTblEntry));
  entry->rtekind = RTE_SUBQUERY;
  entry->subquery = subquery;
  entry->inFromCl = true;
  entry->eref = PG(makeAlias("keyed", NIL));
  name_new_columns(entry);
  return entry;
}

void name_new_columns(RangeTblEntry* entry) {
  for (const TargetEntry* column : outputs_of(entry->subquery)) {
    if (column->resno <= list_length(entry->eref->colnames)) continue;
    const char* name = column->resname != nullptr ? column->resname : "value";
    entry->eref->colnames = PG(lappend(entry->eref->colnames, makeString(pstrdup(name))));
  }
}

Query* select_from(Query* subquery) {
  // For the WITH queries of outer levels.
  PG(IncrementVarSublevelsUp(pg::node(subquery), 1, 1));
  Query* query = PG(makeNode(Query));
  query->commandType = CMD_SELECT;
  query->canSetTag = true;
  query->rtable = pg::list_of<RangeTblEntry>({entry_for(subquery)});
  List* items = pg::list_of<Node>({pg::reference_to(1)});
  query->jointree = PG(makeFromExpr(items, nullptr));
  for (TargetEntry* column : outputs_of(subquery)) {
    Var* value = PG(makeVarFromTargetEntry(1, column));
    query->targetList =
        PG(lappend(query->targetList, makeTargetEntry(&value->xpr, column->resno, column->resname, false)));
  }
  return query;
}

bool has_constant_limit(const Query* level) {
  // An offset can fall among ties, and a rank cannot tell those apart.
  return level->limitCount != nullptr && count_in(level->limitCount) != nullptr &&
         (level->limitOffset == nullptr ||
          (count_in(level->limitOffset) != nullptr && level->limitOption != LIMIT_OPTION_WITH_TIES));
}

// SELECT ... FROM (SELECT *, row_number() OVER (PARTITION BY keys ORDER BY ...) FROM (level)) WHERE ...
void limit_each_key(Query* level, const std::vector<Var*>& keys) {
  const int64 offset =
      level->limitOffset != nullptr ? DatumGetInt64(count_in(level->limitOffset)->constvalue) : 0;
  const int64 count = DatumGetInt64(count_in(level->limitCount)->constvalue);
  const int width = static_cast<int>(outputs_of(level).size());
  Query* rows = pg::copy(level);
  rows->limitCount = rows->limitOffset = nullptr;
  rows->limitOption = Query{}.limitOption;
  std::vector<SortGroupClause*> order = pg::items<SortGroupClause>(pg::copy(rows->sortClause));
  std::vector<Var*> order_columns;
  order_columns.reserve(order.size());
  for (SortGroupClause* clause : order)
    order_columns.push_back(expose(rows, PG(get_sortgroupclause_expr(clause, rows->targetList))));
  if (!rows->hasDistinctOn) rows->sortClause = NIL;

  Query* numbered = select_from(rows);
  WindowClause* window = PG(makeNode(WindowClause));
  window->frameOptions = FRAMEOPTION_DEFAULTS;
  window->winref = 1;
  for (size_t i = 0; i < order.size(); ++i)
    order[i]->tleSortGroupRef =
        clause_for(numbered, output_for(numbered, pg::node(order_columns[i])))->tleSortGroupRef;
  window->orderClause = pg::list_of(order);
  numbered->windowClause = pg::list_of<WindowClause>({window});
  numbered->hasWindowFuncs = true;
  for (Var* key : keys) add_key(numbered, pg::node(key));
  WindowFunc* number = PG(makeNode(WindowFunc));
  number->winfnoid = level->limitOption == LIMIT_OPTION_WITH_TIES ? F_RANK_ : F_ROW_NUMBER;
  number->wintype = INT8OID;
  number->winref = window->winref;
  Var* place = expose(numbered, pg::node(number));

  Query* limited = select_from(numbered);
  limited->targetList = PG(list_truncate(limited->targetList, width));
  std::vector<Node*> bounds = {compare_place(place, "<=", offset + count)};
  if (offset > 0) bounds.push_back(compare_place(pg::copy(place), ">", offset));
  limited->jointree->quals = pg::conjunction_of(bounds);
  *level = *limited;
}

}  // namespace pg_trickle::lifting
