#include "pg_trickle/matching/columns.hpp"

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/matching/periods.hpp"

namespace pg_trickle::matching {
namespace {

bool is_aggregate(const Node* node) { return IsA(node, Aggref) || IsA(node, GroupingFunc); }

bool returns_set(const Node* node) {
  return (IsA(node, FuncExpr) && castNode(FuncExpr, node)->funcretset) ||
         (IsA(node, OpExpr) && castNode(OpExpr, node)->opretset);
}

// Anything else is better computed than read.
bool is_worth_reading(Node* expression) {
  return pg::contains(expression, [](Node* node, int) {
    return IsA(node, Var) || IsA(node, SubLink) || IsA(node, WindowFunc) || is_aggregate(node) ||
           returns_set(node);
  });
}

bool is_compatible(Oid op, Oid equality) {
  return PG(equality_ops_are_compatible(op, equality) ||
            (get_negator(op) != InvalidOid && equality_ops_are_compatible(get_negator(op), equality)));
}

}  // namespace

Columns::Columns(Pairing& pairing, const Form& form, int number) : pairing_(pairing), form_(form) {
  const Query& query = *form.level.query;
  Terms& terms = pairing.stored_terms;
  std::map<Term, Oid> keys;
  TermSet exact_keys;
  // A group's 1.0 stands for its 1.00 too, which is not the same as text.
  TermSet inexact_keys;
  for (auto* key : pg::items<SortGroupClause>(query.groupClause)) {
    Node* value = PG(get_sortgroupclause_expr(key, query.targetList));
    const analyze::TypeId type = analyze::type_of(value);
    const bool is_exact =
        analyze::is_exact(type) &&
        key->eqop == PG(lookup_type_cache(getBaseType(type.type), TYPECACHE_EQ_OPR))->eq_opr;
    (is_exact ? exact_keys : inexact_keys).insert(terms.of(value));
    keys[terms.of(value)] = key->eqop;
    if (query.groupingSets != NIL) keys_of_sets_.insert(terms.of(value));
  }
  for (const auto* output : pg::items<TargetEntry>(query.targetList)) {
    Node* value = pg::node(output->expr);
    const AttrNumber position = form.columns[output->resno - 1];
    const Term term = position != 0 ? terms.of(value) : 0;
    if (position == 0 || !(keys.contains(term) || is_worth_reading(value))) continue;
    Stored column{value, PG(makeVarFromTargetEntry(number, const_cast<TargetEntry*>(output)))};
    column.column->varattno = column.column->varattnosyn = position;
    column.has_window = query.hasWindowFuncs && PG(contain_windowfuncs(value));
    column.equality = keys.contains(term) ? keys[term] : InvalidOid;
    column.is_uniform = !column.has_window;
    pg::walk(pg::is_aggregated(query) ? value : nullptr, [&](Node* node, int) {
      if (exact_keys.contains(terms.of(node))) return false;
      if (is_aggregate(node) || inexact_keys.contains(terms.of(node)) ||
          (IsA(node, SubLink) && (query.hasAggs || !inexact_keys.empty())))
        column.is_uniform = false;
      return column.is_uniform && !IsA(node, SubLink);
    });
    stored_.emplace(term, column);
  }
}

const Columns::Stored* Columns::stored(Node* expression) {
  if (IsA(expression, List) || IsA(expression, FromExpr) || IsA(expression, JoinExpr) ||
      IsA(expression, Query))
    return nullptr;
  const auto found = stored_.find(pairing_.asked_terms.of(expression));
  return found != stored_.end() ? &found->second : nullptr;
}

Node* Columns::find(Node* expression) {
  const Stored* found = stored(expression);
  return found != nullptr && !found->has_window ? pg::node(pg::copy(found->column)) : nullptr;
}

Node* Columns::fail(Obstacle obstacle) {
  if (!lack) lack = std::move(obstacle);
  return nullptr;
}

Node* Columns::of_each_row(Node* expression) {
  if (expression == nullptr) return nullptr;
  if (const Stored* found = stored(expression); found != nullptr && found->is_uniform)
    return find(expression);
  if (Node* comparison = as_comparison(expression)) return comparison;
  if (Node* period = as_longer_period(expression)) return period;
  return from_parts(expression, [&](Node* part) { return of_each_row(part); });
}

Node* Columns::for_comparing(Node* expression, Oid collation) {
  const Stored* found = stored(expression);
  const bool is_key =
      found != nullptr && found->equality != InvalidOid && found->column->varcollid == collation &&
      found->equality == PG(lookup_type_cache(getBaseType(found->column->vartype), TYPECACHE_EQ_OPR))->eq_opr;
  return is_key ? find(expression) : of_each_row(expression);
}

// Null unless it compares a key, or tests one for NULL, in a way that holds for all of the key's group.
Node* Columns::as_comparison(Node* node) {
  if (form_.level.query->groupClause == NIL) return nullptr;
  if (IsA(node, NullTest) && !castNode(NullTest, node)->argisrow) {
    const Stored* key = stored(pg::node(castNode(NullTest, node)->arg));
    return key != nullptr && key->equality != InvalidOid
               ? from_parts(node, [&](Node* part) { return find(part); })
               : nullptr;
  }
  const bool is_list = IsA(node, ScalarArrayOpExpr);
  if (!is_list && !IsA(node, OpExpr)) return nullptr;
  const Oid op = is_list ? castNode(ScalarArrayOpExpr, node)->opno : castNode(OpExpr, node)->opno;
  const Oid collation = PG(exprInputCollation(node));
  const Translation operand = [&](Node* part) {
    if (IsA(part, List)) return from_parts(part, operand);
    const Stored* key = stored(part);
    const bool is_compared =
        key != nullptr && key->equality != InvalidOid && is_compatible(op, key->equality);
    return is_compared ? for_comparing(part, collation) : of_each_row(part);
  };
  return from_parts(node, operand);
}

// A day is that of any of its hours.
Node* Columns::as_longer_period(Node* node) {
  const auto wanted = period_of(node);
  if (!wanted || stored(wanted->time) != nullptr) return nullptr;
  for (const auto& entry : stored_) {
    const Stored& column = entry.second;
    const auto kept = column.is_uniform ? period_of(column.expression) : std::nullopt;
    if (!kept || !kept->is_start ||
        pairing_.stored_terms.of(kept->time) != pairing_.asked_terms.of(wanted->time))
      continue;
    pairing_.turns_on_constants = true;
    if (!determines(*kept, *wanted, form_.zone)) continue;
    const Translation replace = [&](Node* part) {
      return part == wanted->time ? pg::node(pg::copy(column.column)) : from_parts(part, replace);
    };
    return from_parts(node, replace);
  }
  return nullptr;
}

Node* Columns::of_stored_row(Node* expression, Done done) {
  if (expression == nullptr) return nullptr;
  if (const Stored* found = stored(expression); found != nullptr && (done.windows || !found->has_window))
    return pg::node(pg::copy(found->column));
  if (IsA(expression, Aggref))
    return fail({Obstacle::Aggregate, analyze::function_name(castNode(Aggref, expression)->aggfnoid)});
  if (IsA(expression, GroupingFunc)) return fail({Obstacle::Aggregate, "grouping"});
  if (IsA(expression, WindowFunc) && (done.choices || done.set_returning))
    return fail({Obstacle::Aggregate, analyze::function_name(castNode(WindowFunc, expression)->winfnoid)});
  if (returns_set(expression) && done.set_returning) return fail({Obstacle::Column, "a set"});
  // Grouping sets make it NULL as a whole.
  if (!keys_of_sets_.empty() && !IsA(expression, List) &&
      keys_of_sets_.contains(pairing_.asked_terms.of(expression)))
    return fail({Obstacle::Column, "a key of its grouping sets"});
  if (Node* period = keys_of_sets_.empty() ? as_longer_period(expression) : nullptr) return period;
  return from_parts(expression, [&](Node* part) { return of_stored_row(part, done); });
}

Node* Columns::from_parts(Node* node, const Translation& translate) {
  if (lack) return nullptr;
  if (IsA(node, Query)) return within_subquery(node, 0, translate);
  const Var* column = IsA(node, Var) ? castNode(Var, node) : nullptr;
  if (column == nullptr || column->varlevelsup > 0 || !pairing_.covers(column->varno))
    return pg::replace_children(node, translate);
  RangeTblEntry* entry = pairing_.asked.entry(column->varno);
  return fail({Obstacle::Column, fmt::format("{}.{}", entry->eref->aliasname,
                                             PG(get_rte_attribute_name(entry, column->varattno)))});
}

Node* Columns::within_subquery(Node* node, Index depth, const Translation& translate) {
  if (IsA(node, Var) && castNode(Var, node)->varlevelsup == depth) {
    Var* own = pg::copy(castNode(Var, node));
    own->varlevelsup = 0;
    Node* value = translate(pg::node(own));
    if (value != nullptr) PG(IncrementVarSublevelsUp(value, static_cast<int>(depth), 0));
    return value;
  }
  if ((IsA(node, Aggref) && castNode(Aggref, node)->agglevelsup == depth) ||
      (IsA(node, GroupingFunc) && castNode(GroupingFunc, node)->agglevelsup == depth))
    return fail({Obstacle::Column, "an aggregate within a subquery"});
  return pg::replace_children(
      node, [&](Node* part) { return within_subquery(part, depth + (IsA(node, Query) ? 1 : 0), translate); });
}

}  // namespace pg_trickle::matching
