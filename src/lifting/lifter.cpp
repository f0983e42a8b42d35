// Every step here keeps the query's rows, for every value of what comes from outside. So a step that does not
// apply is left out, and the caller looks at the end for what is left.
//
// A filter commutes with inner joins and with the preserved side of an outer join. So each open condition is
// first *raised* as far as it goes: to the WHERE, or to the ON of the outer join on whose nullable side it
// is.
//
// An equality `a.x = v` in the WHERE discards every row in which `a.x` is anything else. So wherever `a.x`
// can be seen, `b.y = v` may become `b.y = a.x`: the two differ only for rows that are discarded. That *ties*
// the other uses of `v` to one *anchor*. The anchor then commutes with grouping, windows, DISTINCT and LIMIT,
// once its column is among their keys, since the rows that pass it are exactly one value of that key.
#include "lifter.hpp"

#include "columns.hpp"

namespace pg_trickle::lifting {
namespace {

const Var* column_of(const Equality& equality) {
  return IsA(equality.key, Var) ? castNode(Var, equality.key) : nullptr;
}

// Those on a plain column of these entries. An expression need not be NULL in a padded row.
std::vector<Equality> within(const std::vector<int>& entries, std::vector<Equality> equalities) {
  std::erase_if(equalities, [&](const Equality& equality) {
    return column_of(equality) == nullptr || std::ranges::count(entries, column_of(equality)->varno) == 0;
  });
  return equalities;
}

// The preserved side of a left or right join, and then the other.
std::pair<Node*, Node*> sides_of(const JoinExpr* join) {
  return join->jointype == JOIN_RIGHT ? std::pair(join->rarg, join->larg) : std::pair(join->larg, join->rarg);
}

bool is_read_whole(Query* level, int position) {
  return pg::contains(pg::node(level), [&](Node* node, int depth) {
    const Var* column = IsA(node, Var) ? castNode(Var, node) : nullptr;
    return column != nullptr && column->varattno == 0 && column->varno == position &&
           static_cast<int>(column->varlevelsup) == depth;
  });
}

// Whether the condition compares `key` itself, in a way that cannot part a group.
bool compares_whole_groups(Node* condition, Node* key) {
  const auto* test = IsA(condition, OpExpr) ? castNode(OpExpr, condition) : nullptr;
  const auto* list = IsA(condition, ScalarArrayOpExpr) ? castNode(ScalarArrayOpExpr, condition) : nullptr;
  if (test == nullptr && list == nullptr) return false;
  return PG(list_member_ptr(test != nullptr ? test->args : list->args, key)) &&
         (test != nullptr ? respects_groups(test->opno, test->inputcollid, key)
                          : respects_groups(list->opno, list->inputcollid, key));
}

// As to_tsvector(body) is in to_tsvector(body) @@ $1. It is then worth storing.
bool is_compared_with_value(Node* condition, Node* operand) {
  const std::vector<Node*> sides =
      pg::items(IsA(condition, OpExpr) ? castNode(OpExpr, condition)->args : NIL);
  return sides.size() == 2 && (operand == sides[0] || operand == sides[1]) &&
         is_value(sides[operand == sides[0] ? 1 : 0]) && !is_value(operand) && !IsA(operand, RelabelType) &&
         PG(get_typtype(exprType(operand))) != TYPTYPE_PSEUDO && outside_value_in(operand) == nullptr;
}

// A condition of the WHERE as one on the level's columns; null if it does not commute with the level.
Node* above(Query* level, Node* condition) {
  const bool merges_rows =
      pg::is_aggregated(*level) || level->windowClause != NIL || level->distinctClause != NIL;
  const auto is_column = [&](Node* node) {
    if (IsA(node, List) || IsA(node, CaseWhen)) return false;
    if (!merges_rows) return IsA(node, Var) || is_compared_with_value(condition, node);
    return !is_value(node) && is_common_key(level, node) &&
           (has_one_spelling(node) || compares_whole_groups(condition, node));
  };
  bool commutes = is_portable(condition);
  pg::walk(condition, [&](Node* node, int) {
    if (!commutes || IsA(node, SubLink) || is_column(node)) return false;
    commutes = !IsA(node, Var);
    return commutes;
  });
  if (!commutes) return nullptr;
  return replaced(condition, [&](Node* node) {
    return IsA(node, SubLink) ? node : is_column(node) ? pg::node(expose(level, node)) : nullptr;
  });
}

Node* on_column(const Equality& equality, Var* column) {
  return replaced(pg::node(equality.test),
                  [&](Node* node) { return node == equality.key ? pg::node(column) : nullptr; });
}

void add_column(Node* operation, const Var* column) {
  if (!IsA(operation, SetOperationStmt)) return;
  auto* step = castNode(SetOperationStmt, operation);
  step->colTypes = PG(lappend_oid(step->colTypes, column->vartype));
  step->colTypmods = PG(lappend_int(step->colTypmods, column->vartypmod));
  step->colCollations = PG(lappend_oid(step->colCollations, column->varcollid));
  if (step->op != SETOP_UNION || !step->all) {
    SortGroupClause* grouping = grouping_for(pg::node(pg::copy(column)), 0);
    step->groupClauses = PG(lappend(step->groupClauses, grouping));
  }
  add_column(step->larg, column);
  add_column(step->rarg, column);
}

int leftmost_of(Node* operation) {
  while (IsA(operation, SetOperationStmt)) operation = castNode(SetOperationStmt, operation)->larg;
  return castNode(RangeTblRef, operation)->rtindex;
}

void append_output(Query* level, Var* column) {
  const auto position = static_cast<AttrNumber>(list_length(level->targetList) + 1);
  level->targetList =
      PG(lappend(level->targetList, makeTargetEntry(&column->xpr, position, pstrdup("key"), false)));
}

// The condition with another column of the same type in place of its own.
Node* at_position(const Equality& equality, int position) {
  Var* column = pg::copy(column_of(equality));
  column->varattno = column->varattnosyn = static_cast<AttrNumber>(position);
  return on_column(equality, column);
}

}  // namespace

Node* Lifter::inherit(Node* condition, Node* from) {
  if (is_secure(from)) secure_.insert(condition);
  return condition;
}

// Policies come out before the conditions that they shield from hidden rows.
void Lifter::raise(Query* level, Node* item, bool lifts_subqueries, Conditions& raised) {
  if (IsA(item, RangeTblRef))
    return raise_from_entry(level, castNode(RangeTblRef, item)->rtindex, lifts_subqueries, raised);
  auto* join = IsA(item, JoinExpr) ? castNode(JoinExpr, item) : nullptr;
  if (join != nullptr && join->jointype == JOIN_FULL) return;
  if (join != nullptr && join->jointype != JOIN_INNER) {
    Conditions own = analyze::conjuncts(join->quals);
    raise(level, sides_of(join).first, lifts_subqueries, raised);
    raise(level, sides_of(join).second, lifts_subqueries, own);
    join->quals = pg::conjunction_of(own);
    return;
  }
  const Conditions children =
      join != nullptr ? Conditions{join->larg, join->rarg} : pg::items(castNode(FromExpr, item)->fromlist);
  for (Node* child : children) raise(level, child, lifts_subqueries, raised);
  Node*& place = join != nullptr ? join->quals : castNode(FromExpr, item)->quals;
  Conditions kept;
  for (Node* condition : analyze::conjuncts(place))
    (openness_.is_open(condition) ? raised : kept).push_back(condition);
  place = pg::conjunction_of(kept);
}

void Lifter::raise_from_entry(Query* level, int position, bool lifts_subqueries, Conditions& raised) {
  RangeTblEntry* entry = rt_fetch(position, level->rtable);
  for (Node* policy : pg::items(std::exchange(entry->securityQuals, NIL))) {
    for (Node* condition : analyze::conjuncts(policy)) {
      secure_.insert(condition);
      raised.push_back(condition);
    }
  }
  if (!lifts_subqueries || entry->rtekind != RTE_SUBQUERY || entry->lateral ||
      !openness_.is_open(entry->subquery) || is_read_whole(level, position))
    return;
  for (Node* condition : lift_subquery(entry->subquery)) {
    PG(ChangeVarNodes(condition, 1, position, 0));
    if (entry->security_barrier) secure_.insert(condition);
    raised.push_back(condition);
  }
  name_new_columns(entry);
}

void Lifter::tie_conditions(Node** place, const Equalities& known, int depth) {
  Conditions conditions = analyze::conjuncts(*place);
  for (Node*& condition : conditions) {
    const std::optional<Equality> equality = known.empty() ? std::nullopt : as_equality(condition);
    if (!equality || !openness_.is_open(condition)) continue;
    Node* best = nullptr;
    for (const Equality& anchor : known) {
      Node* tied = tie(*equality, anchor, depth);
      // A literal may equal those of several anchors by chance.
      if (tied != nullptr && (best == nullptr || (!openness_.is_stored(best) && openness_.is_stored(tied))))
        best = tied;
    }
    if (best == nullptr) continue;
    condition = best;
    ++ties_;
  }
  *place = pg::conjunction_of(conditions);
}

// In the queries at and below `tree`, of which the outermost lie `depth` levels below the anchors.
void Lifter::tie_nested(Node* tree, const Equalities& known, int depth) {
  const int base = tree != nullptr && IsA(tree, Query) ? depth : depth - 1;
  pg::walk(tree, [&](Node* node, int below) {
    if (!IsA(node, Query)) return true;
    auto* nested = castNode(Query, node);
    Conditions raised;
    raise(nested, pg::node(nested->jointree), false, raised);
    for (Node* condition : analyze::conjuncts(nested->jointree->quals)) raised.push_back(condition);
    nested->jointree->quals = pg::conjunction_of(raised);
    for (Node** place : qualifications_of(nested)) tie_conditions(place, known, base + below);
    return true;
  });
}

// An ON can see only the join's own tables, and only its preserved side is subject to what is known above.
void Lifter::tie_joins(Node* item, const Equalities& known) {
  if (IsA(item, FromExpr)) {
    for (Node* child : pg::items(castNode(FromExpr, item)->fromlist)) tie_joins(child, known);
  }
  if (!IsA(item, JoinExpr) || castNode(JoinExpr, item)->jointype == JOIN_FULL) return;
  auto* join = castNode(JoinExpr, item);
  const auto [preserved, other] = sides_of(join);
  tie_joins(preserved, known);
  if (join->jointype == JOIN_INNER) return tie_joins(other, known);
  Equalities own;
  for (Node* condition : analyze::conjuncts(join->quals)) {
    if (const auto equality = as_equality(condition)) own.push_back(*equality);
  }
  tie_joins(other, own);
  const Equalities visible = within(entries_in(preserved), known);
  tie_conditions(&join->quals, visible, 0);
  tie_nested(join->quals, visible, 1);
}

// What a subquery in FROM has kept is tied to a table before it, which makes it LATERAL.
void Lifter::tie_subqueries(Query* level, const Equalities& known) {
  const std::vector<RangeTblEntry*> entries = pg::items<RangeTblEntry>(level->rtable);
  const bool sees_left = std::ranges::none_of(entries, [](const RangeTblEntry* entry) {
    return entry->rtekind == RTE_JOIN && (entry->jointype == JOIN_RIGHT || entry->jointype == JOIN_FULL);
  });
  for (int position = 1; position <= std::ssize(entries); ++position) {
    RangeTblEntry* entry = entries[position - 1];
    if (entry->rtekind != RTE_SUBQUERY || !openness_.is_open(entry->subquery)) continue;
    std::vector<int> before = entries_in(pg::node(level->jointree));
    before.erase(sees_left ? std::ranges::find(before, position) : before.begin(), before.end());
    const int ties = ties_;
    tie_nested(pg::node(entry->subquery), within(before, known), 1);
    if (ties_ > ties) entry->lateral = true;
  }
}

// Takes the equalities out of `conditions`, leaves ties in their place, and gives one for each key. `known`
// gets them all. The choice must not depend on the order in which the query names its tables.
Lifter::Equalities Lifter::choose_anchors(Query* level, Conditions& conditions, Equalities& known) {
  std::erase_if(conditions, [&](Node* condition) {
    const auto equality = openness_.is_open(condition) ? as_equality(condition) : std::nullopt;
    if (equality) known.push_back(*equality);
    return equality.has_value();
  });
  const auto rank = [&](const Equality& equality) {
    const Var* column = column_of(equality);
    const RangeTblEntry* entry = column != nullptr ? rt_fetch(column->varno, level->rtable) : nullptr;
    return std::tuple(column == nullptr, !is_among(level->groupClause, level, equality.key),
                      !is_secure(pg::node(equality.test)),
                      entry != nullptr && entry->rtekind == RTE_RELATION ? entry->relid : OID_MAX,
                      column != nullptr ? column->varattno : 0);
  };
  std::stable_sort(known.begin(), known.end(), [&](auto& a, auto& b) { return rank(a) < rank(b); });
  Equalities anchors;
  for (const Equality& equality : known) {
    const auto absorbs = [&](const Equality& anchor) {
      Node* tied = tie(equality, anchor, 0);
      if (tied == nullptr || PG(equal(equality.key, anchor.key))) return tied != nullptr;
      // Two literals may be equal by chance.
      if (outside_value_in(equality.value) == nullptr && !openness_.is_stored(tied)) return false;
      conditions.push_back(tied);
      return true;
    };
    if (std::ranges::none_of(anchors, absorbs)) anchors.push_back(equality);
  }
  return anchors;
}

std::vector<Node*> Lifter::lift(Query* level, bool keeps_where) {
  PG(check_stack_depth());
  if (level->setOperations != nullptr && !keeps_where) return lift_set_operation(level);
  Conditions raised;
  raise(level, pg::node(level->jointree), true, raised);
  // A grouping set can leave out the key, or have a row for a key that is absent.
  const bool lifts = !keeps_where && level->groupingSets == NIL;
  const bool had_groups = level->groupClause != NIL;
  Equalities known;
  const Equalities anchors = lifts ? choose_anchors(level, raised, known) : Equalities{};
  tie_joins(pg::node(level->jointree), known);
  tie_subqueries(level, known);
  const std::vector<int> entries = entries_in(pg::node(level->jointree));
  for (Node* condition : raised) tie_nested(condition, within(entries, known), 1);
  // Of the known columns, only the anchors will be among the groups.
  for (Node* tree : {pg::node(level->targetList), level->havingQual})
    tie_nested(tree, within(entries, anchors), 1);

  Conditions lifted;
  for (const Equality& anchor : anchors)
    lifted.push_back(inherit(on_column(anchor, add_key(level, anchor.key)), pg::node(anchor.test)));
  Conditions kept = analyze::conjuncts(level->jointree->quals);
  for (Node* condition : raised) {
    const bool may_leave = lifts && !pg::is_limited(*level) && openness_.is_open(condition);
    if (Node* outside = may_leave ? above(level, condition) : nullptr) {
      lifted.push_back(inherit(outside, condition));
    } else {
      kept.push_back(condition);
    }
  }
  level->jointree->quals = pg::conjunction_of(kept);
  if (had_groups && !pg::is_limited(*level)) lift_having(level, lifted);
  return lifted;
}

void Lifter::lift_having(Query* level, Conditions& lifted) {
  if (level->windowClause != NIL || level->distinctClause != NIL) return;
  Conditions kept;
  for (Node* condition : analyze::conjuncts(level->havingQual)) {
    if (openness_.is_open(condition, true) && is_portable(condition)) {
      lifted.push_back(over_columns(level, condition));
    } else {
      kept.push_back(condition);
    }
  }
  level->havingQual = pg::conjunction_of(kept);
}

std::vector<Node*> Lifter::lift_subquery(Query* level) {
  const bool limited = pg::is_limited(*level);
  Conditions lifted = lift(level, gives_one_row(level) || (limited && !has_constant_limit(level)));
  if (!limited || lifted.empty()) return lifted;
  std::vector<Var*> keys;
  for (Node* condition : lifted) keys.push_back(linitial_node(Var, PG(pull_var_clause(condition, 0))));
  limit_each_key(level, keys);
  return lifted;
}

// Each branch must have a key for each value, and nothing else.
std::vector<Node*> Lifter::lift_set_operation(Query* level) {
  const int width = list_length(level->targetList);
  std::vector<std::pair<RangeTblEntry*, Query*>> branches;
  Equalities first;
  for (RangeTblEntry* entry : pg::items<RangeTblEntry>(level->rtable)) {
    if (entry->rtekind != RTE_SUBQUERY) continue;
    Query* rows = pg::copy(entry->subquery);
    Equalities keys;
    for (Node* condition : lift_subquery(rows)) {
      const auto key = as_equality(condition);
      if (!key || column_of(*key) == nullptr) return {};
      keys.push_back(*key);
    }
    if (branches.empty()) first = keys;
    if (keys.size() != first.size()) return {};
    Query* branch = keys.empty() ? rows : select_from(rows);
    if (!keys.empty()) branch->targetList = PG(list_truncate(branch->targetList, width));
    for (const Equality& wanted : first) {
      Node* pattern = at_position(wanted, 1);
      const auto same = std::ranges::find_if(keys, [&](const Equality& key) {
        Node* candidate = at_position(key, 1);
        return PG(equal(candidate, pattern));
      });
      if (same == keys.end()) return {};
      append_output(branch, pg::copy(column_of(*same)));
      keys.erase(same);
    }
    branches.emplace_back(entry, branch);
  }
  for (const auto& [entry, branch] : branches) {
    entry->subquery = branch;
    name_new_columns(entry);
  }
  Conditions lifted;
  for (const Equality& key : first) {
    const int position = list_length(level->targetList) + 1;
    Var* column = pg::copy(column_of(key));
    column->varattno = column->varattnosyn = static_cast<AttrNumber>(position);
    column->varnosyn = column->varno = leftmost_of(level->setOperations);
    add_column(level->setOperations, column);
    append_output(level, column);
    lifted.push_back(at_position(key, position));
  }
  return lifted;
}

}  // namespace pg_trickle::lifting
