#include "pg_trickle/matching/terms.hpp"

#include "pg_trickle/analyze/scalar.hpp"

namespace pg_trickle::matching {
namespace {

// The first part of a term that is no node's. A node's is its tag.
enum Construct : int {
  OwnColumn = -100,
  OuterColumn,
  Names,
  SortKey,
  Keys,
  Conjuncts,
  Disjuncts,
  Groups,
  SetReturning,
  Distinct,
  Limit,
  Relations,
  Outputs,
};

constexpr int64 kMaxLookups = 200'000;

// Whether the operator gives the very same value as its commutator. A union of ranges need not.
bool commutes_exactly(const OpExpr& call) {
  return call.opresulttype == BOOLOID ||
         (analyze::is_builtin(call.opno) && PG(TypeCategory(call.opresulttype)) == TYPCATEGORY_NUMERIC);
}

}  // namespace

Term Dictionary::term(std::vector<int64> parts, const Node* rest) {
  ++lookups_;
  auto& alike = terms_[std::move(parts)];
  for (const auto& known : alike) {
    if (known.first == rest || PG(equal(known.first, rest))) return known.second;
  }
  return alike.emplace_back(rest, unique()).second;
}

bool Dictionary::is_exhausted() const { return lookups_ > kMaxLookups; }

Terms::Terms(Dictionary& dictionary, const Level& level, std::vector<int> placed, Terms* outer)
    : dictionary_(dictionary), level_(level), placed_(std::move(placed)), outer_(outer) {}

int Terms::place_of(int number) const {
  const auto found = std::ranges::find(placed_, number);
  return found == placed_.end() ? 0 : static_cast<int>(found - placed_.begin()) + 1;
}

Term Terms::of(Node* expression) {
  if (expression == nullptr) return 0;
  if (const auto known = known_.find(expression); known != known_.end()) return known->second;
  const Term term = compute(expression);
  return known_[expression] = term;
}

Term Terms::compute(Node* node) {
  if (IsA(node, Var)) return of_variable(*castNode(Var, node));
  if (IsA(node, Const) || IsA(node, Param)) return dictionary_.term({nodeTag(node)}, node);
  if (IsA(node, OpExpr)) return of_operator(castNode(OpExpr, node));
  if (IsA(node, SubLink)) return of_sublink(castNode(SubLink, node));
  if (is_andclause(node)) return of_set(Conjuncts, of_conjuncts(node));
  if (is_orclause(node)) {
    TermSet choices;
    for (Node* choice : pg::items(castNode(BoolExpr, node)->args)) choices.insert(of(choice));
    return of_set(Disjuncts, choices);
  }
  if (IsA(node, List)) {
    std::vector<int64> parts{T_List};
    for (Node* element : pg::items(castNode(List, node))) parts.push_back(of(element));
    return dictionary_.term(std::move(parts));
  }
  return of_parts(node, {nodeTag(node)});
}

// The server compares whatever else the node has.
Term Terms::of_parts(Node* node, std::vector<int64> parts) {
  static Node child{T_Invalid};
  Node* rest = pg::replace_children(node, [&](Node* part) {
    parts.push_back(of(part));
    return &child;
  });
  if (IsA(rest, WindowFunc)) parts.push_back(of_window(std::exchange(castNode(WindowFunc, rest)->winref, 0)));
  return dictionary_.term(std::move(parts), rest);
}

Term Terms::column_of(const Var& column) {
  const int place = place_of(column.varno);
  if (place == 0) return dictionary_.term({OwnColumn, -column.varno, column.varattno});
  const RangeTblEntry* entry = level_.entry(column.varno);
  if (entry->rtekind == RTE_RELATION) return dictionary_.term({OwnColumn, place, column.varattno});
  const Rows& rows = rows_of(column.varno);
  // A row's fields have names.
  if (column.varattno == 0)
    return dictionary_.term({Names, place, with_outputs(rows)}, pg::node(entry->eref->colnames));
  return rows.outputs.empty() ? dictionary_.term({OwnColumn, place, column.varattno})
                              : dictionary_.term({Outputs, place, rows.outputs.at(column.varattno - 1)});
}

Term Terms::representative(Term column) const {
  for (auto next = equated_.find(column); next != equated_.end(); next = equated_.find(column))
    column = next->second;
  return column;
}

void Terms::equate(Term one, Term other) {
  one = representative(one);
  other = representative(other);
  if (one != other) equated_[std::max(one, other)] = std::min(one, other);
  known_.clear();
}

Term Terms::of_variable(const Var& column) {
  Terms* owner = this;
  for (Index up = 0; up < column.varlevelsup; ++up) {
    owner = owner->outer_;
    // It belongs to a level above those that are being matched.
    if (owner == nullptr)
      return dictionary_.term({T_Var, column.varlevelsup - up, column.varno, column.varattno});
  }
  const Term own = owner->representative(owner->column_of(column));
  return column.varlevelsup == 0 ? own : dictionary_.term({OuterColumn, column.varlevelsup, own});
}

Term Terms::of_operator(OpExpr* call) {
  if (list_length(call->args) != 2) return of_parts(pg::node(call), {T_OpExpr});
  std::array<int64, 3> written{call->opno, of(get_leftop(call)), of(get_rightop(call))};
  if (const Oid commutator = commutes_exactly(*call) ? PG(get_commutator(call->opno)) : InvalidOid)
    written = std::min(written, {commutator, written[2], written[1]});
  return dictionary_.term({T_OpExpr, written[0], written[1], written[2], call->inputcollid, call->opcollid});
}

Term Terms::of_window(Index reference) {
  const auto windows = pg::items<WindowClause>(level_.query->windowClause);
  const WindowClause* window = *std::ranges::find(windows, reference, &WindowClause::winref);
  return dictionary_.term({T_WindowClause, of_set(Keys, of_keys(window->partitionClause)),
                           of_order(window->orderClause),
                           window->frameOptions & ~(FRAMEOPTION_NONDEFAULT | FRAMEOPTION_BETWEEN),
                           of(window->startOffset), of(window->endOffset)});
}

Term Terms::of_sublink(SubLink* link) {
  const Rows rows = of_subquery(castNode(Query, link->subselect));
  return dictionary_.term({T_SubLink, link->subLinkType, of(link->testexpr),
                           link->subLinkType == EXISTS_SUBLINK ? rows.term : with_outputs(rows)});
}

Term Terms::with_outputs(const Rows& rows) {
  std::vector<int64> parts{T_TargetEntry, rows.term};
  parts.insert(parts.end(), rows.outputs.begin(), rows.outputs.begin() + rows.width);
  return dictionary_.term(std::move(parts));
}

Term Terms::of_set(int tag, const TermSet& members) {
  std::vector<int64> parts{tag};
  parts.insert(parts.end(), members.begin(), members.end());
  return dictionary_.term(std::move(parts));
}

TermSet Terms::of_conjuncts(Node* condition) {
  TermSet terms;
  for (Node* test : analyze::conjuncts(condition)) terms.insert(of(test));
  return terms;
}

Term Terms::of_key(const SortGroupClause& key) {
  const TargetEntry* output = PG(get_sortgroupref_tle(key.tleSortGroupRef, level_.query->targetList));
  return dictionary_.term({T_SortGroupClause, of(pg::node(output->expr)), key.eqop});
}

TermSet Terms::of_keys(const List* keys) {
  TermSet terms;
  for (const auto* key : pg::items<SortGroupClause>(keys)) terms.insert(of_key(*key));
  return terms;
}

Term Terms::of_order(const List* keys) {
  std::vector<int64> parts{SortKey};
  for (const auto* key : pg::items<SortGroupClause>(keys))
    parts.insert(parts.end(), {of_key(*key), key->sortop, key->nulls_first ? 1 : 0});
  return dictionary_.term(std::move(parts));
}

Term Terms::of_grouping_sets(const List* sets) {
  std::vector<int64> parts{T_GroupingSet};
  for (const auto* set : pg::items<GroupingSet>(sets)) {
    TermSet keys;
    for (int i = 0; set->kind == GROUPING_SET_SIMPLE && i < list_length(set->content); ++i)
      keys.insert(
          of_key(*PG(get_sortgroupref_clause(list_nth_int(set->content, i), level_.query->groupClause))));
    parts.insert(parts.end(), {set->kind, set->kind == GROUPING_SET_SIMPLE ? of_set(Keys, keys)
                                                                           : of_grouping_sets(set->content)});
  }
  return dictionary_.term(std::move(parts));
}

Term Terms::of_grouping() {
  const Query& query = *level_.query;
  if (!pg::is_aggregated(query)) return 0;
  if (blurs_keys_of_sets()) return dictionary_.unique();
  return dictionary_.term({Groups, of_set(Keys, of_keys(query.groupClause)),
                           of_grouping_sets(query.groupingSets), query.groupDistinct ? 1 : 0});
}

bool Terms::blurs_keys_of_sets() {
  const Query& query = *level_.query;
  if (query.groupingSets == NIL) return false;
  std::map<Term, Node*> keys;
  for (Node* key : pg::items(PG(get_sortgrouplist_exprs(query.groupClause, query.targetList)))) {
    if (!keys.emplace(of(key), key).second) return true;
  }
  bool blurs = false;
  for (Node* tree : {pg::node(query.targetList), query.havingQual}) {
    pg::walk(tree, [&](Node* node, int) {
      if (IsA(node, Query) || IsA(node, Aggref)) return false;
      const auto key = keys.find(of(node));
      if (key != keys.end() && !PG(equal(key->second, node))) blurs = true;
      return key == keys.end();
    });
  }
  return blurs;
}

Term Terms::of_set_returning() {
  TermSet calls;
  for (const auto* output :
       pg::items<TargetEntry>(level_.query->hasTargetSRFs ? level_.query->targetList : NIL)) {
    if (PG(expression_returns_set(pg::node(output->expr)))) calls.insert(of(pg::node(output->expr)));
  }
  return of_set(SetReturning, calls);
}

Term Terms::of_distinct() {
  const Query& query = *level_.query;
  return dictionary_.term({Distinct, of_set(Keys, of_keys(query.distinctClause)),
                           query.hasDistinctOn ? of_order(query.sortClause) : 0});
}

Term Terms::of_limit() {
  const Query& query = *level_.query;
  return dictionary_.term({Limit, of_order(query.sortClause), of(query.limitCount), of(query.limitOffset),
                           query.limitOption == LIMIT_OPTION_WITH_TIES ? 1 : 0});
}

Term Terms::of_join(const Join& join) {
  TermSet relations;
  for (const int number : join.relations)
    relations.insert(dictionary_.term({T_RangeTblRef, place_of(number), of_relation(number)}));
  for (const OuterJoin& outer : join.outer_joins) relations.insert(of_outer_join(outer));
  TermSet conditions;
  for (const Condition& condition : join.conditions) conditions.insert(of(condition.test));
  return dictionary_.term({T_FromExpr, of_set(Relations, relations), of_set(Conjuncts, conditions)});
}

Term Terms::of_outer_join(const OuterJoin& join) {
  if (join.sides.size() == 1) return dictionary_.term({T_JoinExpr, of_join(join.sides[0])});
  const Term one = of_join(join.sides[0]);
  const Term other = of_join(join.sides[1]);
  return dictionary_.term({T_JoinExpr, std::min(one, other), std::max(one, other),
                           of_set(Conjuncts, of_conjuncts(join.node->quals))});
}

const Terms::Rows& Terms::rows_of(int number) {
  if (const auto known = rows_.find(number); known != rows_.end()) return known->second;
  Rows rows = place_of(number) != 0 ? of_entry(*level_.entry(number)) : Rows{dictionary_.unique()};
  return rows_[number] = std::move(rows);
}

Terms::Rows Terms::of_entry(const RangeTblEntry& entry) {
  const auto rows = [&](int64 first, int64 second) {
    return Rows{dictionary_.term({T_RangeTblEntry, entry.rtekind, first, second})};
  };
  if (entry.rtekind == RTE_RELATION && entry.tablesample == nullptr)
    return rows(entry.relid, entry.inh ? 1 : 0);
  if (entry.rtekind == RTE_SUBQUERY) return of_subquery(entry.subquery);
  if (entry.rtekind == RTE_CTE) return entry.self_reference ? rows(entry.ctelevelsup, 0) : of_cte(entry);
  if (entry.rtekind == RTE_FUNCTION) return rows(of(pg::node(entry.functions)), entry.funcordinality ? 1 : 0);
  if (entry.rtekind == RTE_TABLEFUNC) return rows(of(pg::node(entry.tablefunc)), 0);
  if (entry.rtekind == RTE_VALUES) return rows(of(pg::node(entry.values_lists)), 0);
  return {dictionary_.unique()};
}

Terms::Rows Terms::of_cte(const RangeTblEntry& entry) {
  Terms* owner = this;
  for (Index up = 0; up < entry.ctelevelsup && owner != nullptr; ++up) owner = owner->outer_;
  for (const auto* with : pg::items<CommonTableExpr>(owner != nullptr ? owner->level_.query->cteList : NIL)) {
    if (std::strcmp(with->ctename, entry.ctename) != 0 || with->search_clause != nullptr ||
        with->cycle_clause != nullptr)
      continue;
    Rows rows = owner->of_subquery(castNode(Query, with->ctequery));
    // Its outer columns are counted from where it is defined.
    if (entry.ctelevelsup > 0)
      rows.term = dictionary_.term({T_CommonTableExpr, rows.term, entry.ctelevelsup});
    return rows;
  }
  return {dictionary_.unique()};
}

Term Terms::of_set_operation(Node* operation) {
  if (IsA(operation, RangeTblRef))
    return with_outputs(of_subquery(level_.entry(castNode(RangeTblRef, operation)->rtindex)->subquery));
  const auto* step = castNode(SetOperationStmt, operation);
  return dictionary_.term({T_SetOperationStmt, step->op, step->all ? 1 : 0, of_set_operation(step->larg),
                           of_set_operation(step->rarg)});
}

Terms::Rows Terms::of_level() {
  const Query& query = *level_.query;
  Rows rows{dictionary_.term(
      {T_Query, query.setOperations != nullptr ? of_set_operation(query.setOperations) : of_join(level_.join),
       of_grouping(), of_set(Conjuncts, of_conjuncts(query.havingQual)), of_set_returning(), of_distinct(),
       of_limit()})};
  for (const auto* output : pg::items<TargetEntry>(query.targetList)) {
    rows.outputs.push_back(of(pg::node(output->expr)));
    rows.width += output->resjunk ? 0 : 1;
  }
  return rows;
}

Terms::Rows Terms::of_subquery(Query* query) {
  PG(check_stack_depth());
  pg::check_for_interrupts();
  if (dictionary_.is_exhausted()) return {dictionary_.unique()};
  const Level level(query);
  std::optional<Rows> least;
  level.assign(level.kinds, [&](const std::vector<int>& placed) {
    Rows rows = Terms(dictionary_, level, placed, this).of_level();
    if (!least || rows.term < least->term) least = std::move(rows);
    return false;
  });
  return *least;
}

}  // namespace pg_trickle::matching
