// Goldstein and Larson's test (SIGMOD 2001). The table's relations and outer joins must be among the level's,
// and its conditions must follow from the level's. Its rows then stand for a superset of what those relations
// give, and what is left of the level must be computed from its columns. How depends on what the table has
// done to its rows since: nothing, or grouped them, or something that only an equal query can use.
#include "pg_trickle/matching/match.hpp"

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/matching/replacement.hpp"
#include "pg_trickle/matching/rollup.hpp"

namespace pg_trickle::matching {
namespace {

// What the table does that no further condition, join or grouping can follow; null if nothing.
const char* final_step(const Query& stored) {
  if (pg::is_limited(stored)) return "LIMIT";
  if (stored.distinctClause != NIL) return "DISTINCT";
  if (stored.hasTargetSRFs) return "set-returning function";
  return stored.groupingSets != NIL ? "ROLLUP, CUBE or GROUPING SETS" : nullptr;
}

class Matcher {
 public:
  Matcher(Pairing& pairing, const Form& form)
      : pairing_(pairing), form_(form), asked_(*pairing.asked.query), stored_(*form.level.query) {}

  Match run() {
    if (!has_same_relations()) return {};
    auto conditions = remaining_conditions(pairing_);
    if (!conditions) return {.obstacle = {Obstacle::Condition}};
    rest_.conditions = std::move(*conditions);
    if (!has_its_outer_joins()) return {};
    if (final_step(stored_) != nullptr) return as_equal();
    if (!pg::is_aggregated(stored_)) return as_rows();
    if (!pg::is_aggregated(asked_)) return {.obstacle = {Obstacle::Grouping}};
    Match best{.obstacle = {Obstacle::Grouping}};
    const bool has_same_groups = has_one_row_for_each_group();
    // A level without groups has its one row even if the table has none for it.
    const bool keeps_its_row =
        asked_.groupClause != NIL || (stored_.groupClause == NIL && rest_.conditions.empty());
    if (has_same_groups && keeps_its_row) best.consider(as_groups());
    if (best.replacement != nullptr) return best;
    if (stored_.havingQual != nullptr) {
      best.consider({.obstacle = {Obstacle::DroppedRows, "HAVING"}});
      return best;
    }
    if (stored_.groupClause != NIL) best.consider(as_rows());
    if (best.replacement == nullptr && has_same_groups && !keeps_its_row) best.consider(as_only_group());
    return best;
  }

 private:
  bool has_same_relations() {
    const Join& asked = pairing_.asked.join;
    for (size_t i = 0; i < pairing_.covered.size(); ++i) {
      const int own = pairing_.stored.relations[i];
      if (pairing_.asked_terms.of_relation(pairing_.covered[i]) != pairing_.stored_terms.of_relation(own) ||
          std::ranges::count(asked.relations, pairing_.covered[i]) !=
              std::ranges::count(pairing_.stored.join.relations, own))
        return false;
    }
    std::ranges::copy_if(asked.relations, std::back_inserter(rest_.relations),
                         [&](int number) { return !pairing_.covers(number); });
    return true;
  }

  bool has_its_outer_joins() {
    TermSet wanted;
    for (const OuterJoin& join : pairing_.stored.join.outer_joins)
      wanted.insert(pairing_.stored_terms.of_outer_join(join));
    for (const OuterJoin& join : pairing_.asked.join.outer_joins) {
      if (wanted.erase(pairing_.asked_terms.of_outer_join(join)) == 0) rest_.outer_joins.push_back(join);
    }
    return wanted.empty();
  }

  [[nodiscard]] bool joins_more() const { return !rest_.relations.empty() || !rest_.outer_joins.empty(); }

  bool has_same_having() {
    return pairing_.asked_terms.of_conjuncts(asked_.havingQual) ==
           pairing_.stored_terms.of_conjuncts(stored_.havingQual);
  }

  // Whether windows over the table's rows are over the query's.
  bool has_same_rows() {
    return !joins_more() && rest_.conditions.empty() &&
           pairing_.asked_terms.of_grouping() == pairing_.stored_terms.of_grouping() && has_same_having();
  }

  bool has_one_row_for_each_group() {
    const TermSet keys = pairing_.asked_terms.of_keys(asked_.groupClause);
    if (joins_more() || asked_.groupingSets != NIL ||
        !std::ranges::includes(pairing_.stored_terms.of_keys(stored_.groupClause), keys))
      return false;
    return std::ranges::all_of(pg::items<SortGroupClause>(stored_.groupClause), [&](SortGroupClause* key) {
      Node* value = PG(get_sortgroupclause_expr(key, stored_.targetList));
      return keys.contains(pairing_.stored_terms.of_key(*key)) ||
             std::ranges::any_of(rest_.conditions, [&](const Condition& rest) {
               return fixes_key(pairing_, rest.test, value, key->eqop);
             });
    });
  }

  Match as_equal() {
    Terms& asked = pairing_.asked_terms;
    Terms& stored = pairing_.stored_terms;
    const bool chooses = pg::is_limited(stored_) || stored_.distinctClause != NIL;
    const Columns::Done done{
        .windows = true, .set_returning = chooses || stored_.hasTargetSRFs, .choices = chooses};
    if (!has_same_rows() || (done.set_returning && asked.of_set_returning() != stored.of_set_returning()) ||
        (chooses && asked.of_distinct() != stored.of_distinct()) ||
        (pg::is_limited(stored_) && asked.of_limit() != stored.of_limit()))
      return {.obstacle = {Obstacle::DroppedRows, final_step(stored_)}};
    Replacement result(pairing_, form_, rest_);
    result.drop_grouping();
    if (done.set_returning) result.query->hasTargetSRFs = false;
    if (chooses) result.drop_distinct();
    if (pg::is_limited(stored_)) result.drop_limit();
    return result.finish([&](Node* value) { return result.columns.of_stored_row(value, done); });
  }

  Match as_groups() {
    const TermSet tested = pairing_.stored_terms.of_conjuncts(stored_.havingQual);
    if (!std::ranges::includes(pairing_.asked_terms.of_conjuncts(asked_.havingQual), tested))
      return {.obstacle = {Obstacle::DroppedRows, "HAVING"}};
    Replacement result(pairing_, form_, rest_);
    result.drop_grouping();
    for (Node* test : analyze::conjuncts(asked_.havingQual)) {
      if (!tested.contains(pairing_.asked_terms.of(test)))
        result.filter(result.columns.of_stored_row(test, {}));
    }
    const Columns::Done done{.windows = has_same_rows()};
    return result.finish([&](Node* value) { return result.columns.of_stored_row(value, done); });
  }

  Match as_only_group() {
    if (asked_.hasWindowFuncs || asked_.hasTargetSRFs) return {.obstacle = {Obstacle::Grouping}};
    Replacement result(pairing_, form_, rest_);
    result.query->hasAggs = true;
    return result.finish([&](Node* value) {
      return unless_empty(result.columns.of_stored_row(value, {}), value, result.columns);
    });
  }

  // The level keeps its grouping, if it has any, and each of the table's rows stands for one or more of its
  // own.
  Match as_rows() {
    Replacement result(pairing_, form_, rest_);
    Columns& columns = result.columns;
    if (!pg::is_aggregated(asked_)) {
      const Columns::Done done{.windows = stored_.hasWindowFuncs && has_same_rows()};
      return result.finish([&](Node* value) { return columns.of_stored_row(value, done); });
    }
    std::map<Term, Node*> keys;
    for (auto* key : pg::items<SortGroupClause>(asked_.groupClause)) {
      Node* value = PG(get_sortgroupclause_expr(key, asked_.targetList));
      const bool is_stored_key =
          pairing_.stored_terms.of_keys(stored_.groupClause).contains(pairing_.asked_terms.of_key(*key));
      Node* column = is_stored_key ? columns.find(value) : nullptr;
      keys[pairing_.asked_terms.of(value)] = column != nullptr ? column : columns.of_each_row(value);
    }
    if (pairing_.asked_terms.blurs_keys_of_sets()) return {.obstacle = {Obstacle::Grouping}};
    const Columns::Translation of_group = [&](Node* node) {
      if (IsA(node, Query) || IsA(node, List)) return columns.from_parts(node, of_group);
      if (const auto key = keys.find(pairing_.asked_terms.of(node)); key != keys.end())
        return pg::copy(key->second);
      if (IsA(node, Aggref) && pg::is_aggregated(stored_))
        return rolled_up(castNode(Aggref, node), pairing_, columns);
      // Such a column depends on a primary key among the keys.
      if (IsA(node, Aggref) || IsA(node, Var)) return columns.of_each_row(node);
      return columns.from_parts(node, of_group);
    };
    return result.finish(of_group);
  }

  Pairing& pairing_;
  const Form& form_;
  const Query& asked_;
  const Query& stored_;
  Join rest_;  // what the level joins and tests beyond the table
};

}  // namespace

void Match::consider(const Match& other) {
  turns_on_constants = turns_on_constants || other.turns_on_constants;
  if (replacement != nullptr || (other.replacement == nullptr && other.obstacle.cause <= obstacle.cause))
    return;
  replacement = other.replacement;
  obstacle = other.obstacle;
}

Match match(const Level& level, const Form& form, bool only_rows) {
  Match best;
  // Such a table could be joined to anything, and would save nothing.
  if (form.level.relations.empty() && !level.relations.empty()) return best;
  Dictionary dictionary;
  level.assign(form.level.kinds, [&](const std::vector<int>& covered) {
    Pairing pairing{level,
                    form.level,
                    covered,
                    Terms(dictionary, level, covered),
                    Terms(dictionary, form.level, form.level.relations),
                    best.turns_on_constants};
    Match attempt = Matcher(pairing, form).run();
    if (attempt.replacement != nullptr && !only_rows && shows_order(level, covered, true))
      attempt = {.obstacle = {Obstacle::Order}};
    best.consider(attempt);
    return best.replacement != nullptr;
  });
  return best;
}

}  // namespace pg_trickle::matching
