// Reach: the stage has outer joins or subqueries, so what becomes of a row depends on the rows that it looks
// up.
//
// Invariant: a row is *reached* if something that it looks up may have changed. For all other rows the
// lookups give what they gave before, so the stage is linear in them, and weights give their delta. The
// reached rows are removed and evaluated again. Reaching too many rows is only slower, provided that the same
// test picks the stored rows and the new ones. So the test uses only columns that the stage stores, and the
// rule needs no key.
//
// For example, with
//
//   SELECT o.id FROM orders o WHERE NOT EXISTS (SELECT FROM payments p WHERE p.order_id = o.id)
//
// let one transaction add order 8 and a payment for order 7. The changed payments reach the rows with id 7.
// The stored row 7 is removed, and the query is run for id 7, which now gives nothing. Order 8 is not
// reached, so it is added if it passes NOT EXISTS against the current payments. Had 8 been paid too, it would
// be reached, and left to the first part.
//
// In an outer join the matched rows are an inner join, which is linear. Only the rows padded with NULLs are
// reached.
//
// A subquery that makes a choice may not give what it gave before. With a key for such rows (choices.hpp),
// the changed ones are reached too, and none is left to weights.
//
// The stream table cannot store columns for the test. If it has a key, that serves instead: the inputs tell
// which keys a change reaches. The same question, asked of one costly column, tells where its stored value
// stands.
#pragma once

#include <utility>
#include "basics.hpp"
#include "pg_trickle/delta/choices.hpp"
#include "pg_trickle/delta/correlation.hpp"
#include "pg_trickle/delta/derivative.hpp"
#include "pg_trickle/delta/rewrite.hpp"

namespace pg_trickle::delta::rules {

namespace reach {

// A row of the stage is reached when some row of `changes` satisfies `conditions` together with it.
struct Reached {
  Rel changes;
  Exprs conditions;
  // The stage's body, perhaps cut down to rows that can be reached.
  Rel body;
  Rel left;     // the rows that look the changes up
  Exprs own{};  // more conditions, on the stage's row alone
};

// Rows that stand for every change in a subquery. Only their `known` columns are those of the subquery's
// rows; a condition on any other is left out, which reaches more.
struct Change {
  Rel rows;
  std::vector<Expr> conditions;
  ColumnSet known;

  void require(const Expr& condition, const ColumnSet& scope) {
    if (!((condition.uses & scope) - known).empty()) return;
    if ((condition.uses - rows->columns).empty()) {
      rows = filter(rows, {condition});
    } else {
      conditions.push_back(condition);
    }
  }
};
using Changes = std::vector<Change>;

class Finder {
 public:
  explicit Finder(Builder& builder) : builder_(builder), body_(builder.stage.body) {}

  std::vector<Reached> finish() && {
    const std::optional<ColumnList>& key = builder_.stage.choice_key;
    if (key && builder_.stage.only_by_key) {
      if (const Rel keys = reached_keys(body_, *key, false)) reach_keys(*key, keys);
    } else {
      const Terms terms = key ? derivative(builder_, rows_under_lookups(body_)) : Terms{};
      if (key && !terms.empty()) reach_keys(*key, sum(builder_, terms, *key).rows);
      visit(body_);
    }
    return std::move(reaches_);
  }

  // With repeats; null if there are none. `netted` leaves out the updates to columns that `tree` lacks.
  Rel reached_keys(const Rel& tree, const ColumnList& key, bool netted) {
    const auto net = [&](const Rel& node) {
      const auto* scan = node->as<Scan>();
      return netted && scan != nullptr && scan->weight && builder_.can_net(scan->columns)
                 ? builder_.netted(node, scan->columns, *scan->weight)
                 : node;
    };
    std::vector<Rel> parts;
    for (const Change& change : changes(tree))
      parts.push_back(prune(transform(change.rows, net), set_of(key)));
    return parts.empty() ? nullptr : united(key, parts);
  }

 private:
  void reach_keys(const ColumnList& key, const Rel& rows) {
    const ColumnList changed = builder_.fresh(key.size());
    Exprs same = pairwise_equal(builder_.plan.query, key, changed);
    for (size_t i = 0; i < key.size(); ++i) same[i].equates = {key[i], changed[i]};
    reaches_.push_back({rename(builder_.without_repeats(rows, key), key, changed), same, body_, body_});
  }

  void visit(const Rel& rel) {
    if (rel->shape == Shape::Linear) return;
    visit(rel->inputs[0]);
    const auto* outer = rel->as<LeftJoin>();
    if (rel->is<Join>() && !looks_up_right(*rel)) return visit(rel->inputs[1]);
    if (rel->inputs.size() < 2 || rel->is<BoundTest>()) return;
    for (const Change& change : changes_to_right(*rel)) {
      Reached reached{change.rows, change.conditions, body_, rel->inputs[0]};
      // Weights already cover the matched rows.
      if (outer != nullptr && !looks_up_right(*rel)) {
        reached.own.push_back(sql("{} IS NULL", outer->marker));
        reached.body = replace(body_, rel.get(),
                               unmatched(builder_.plan.query, rel->inputs[0], rel->inputs[1], outer->on));
      }
      reaches_.push_back(reached);
    }
  }

  Changes changes_to_right(const Node& node) {
    const Rel& right = node.inputs[1];
    if (const auto* outer = node.as<LeftJoin>()) return changes(filter(right, outer->on));
    const auto* lookup = node.as<Lookup>();
    if (const auto tied =
            lookup != nullptr && lookup->kind <= Lookup::Exists ? as_correlated(right) : std::nullopt;
        tied && has_many_by_index(*tied))
      return changes_to_existence(*tied);
    if (lookup == nullptr || lookup->tests.empty()) return changes(right);
    Changes found;
    for (const Change& change : changes(right)) {
      for (const Expr& test : lookup->tests) found.emplace_back(change).require(test, right->columns);
    }
    return found;
  }

  [[nodiscard]] bool has_many_by_index(const Correlated& tied) const {
    const std::optional<int> source = source_under(tied.rows);
    return tied.only_equalities() && !tied.keys.empty() && source &&
           !is_unique(builder_.plan, tied.rows, set_of(tied.keys)) &&
           serves(builder_.plan.query, {*source, tied.keys});
  }

  // A key that has more rows than it gained had one before and has one now.
  Changes changes_to_existence(const Correlated& tied) {
    const Terms terms = derivative(builder_, tied.rows);
    if (terms.empty()) return {};
    const Term all = sum(builder_, terms, tied.keys);
    const ColumnList changed = builder_.fresh(tied.keys.size());
    const ColumnList gained = builder_.fresh(1);
    const Rel by_key =
        make(Aggregate{tied.keys, {{gained[0], sql("sum(greatest({}, 0))", all.weights[0])}}}, {all.rows});
    const Exprs same = pairwise_equal(builder_.plan.query, tied.keys, changed);
    const Rel older =
        make(Order{.sort = {}, .limit = sql("OFFSET {} LIMIT 1", gained[0])}, {filter(tied.rows, same)});
    const Rel flipped = anti_join(rename(by_key, tied.keys + gained, changed + gained), older);
    return {{rename(flipped, changed, tied.keys), tied.conditions, {}}};
  }

  // Ties a change of a join's or lookup's right side to the left rows that see it. Left rows that are gone
  // need no tie: the left side's own changes stand for them.
  static Change seen_from(const Rel& left, Change change) {
    const std::vector<Expr> conditions = std::exchange(change.conditions, {});
    change.known = change.rows->columns;
    if (left->free.empty()) {
      change.rows = make(Join{}, {left, change.rows});
      change.known = change.rows->columns;
    }
    for (const Expr& condition : conditions) change.require(condition, left->columns);
    return change;
  }

  Changes changes(const Rel& rel) {
    if (rel->shape == Shape::Linear && rel->free.empty()) {
      const Terms terms = derivative(builder_, rel);
      if (terms.empty()) return {};
      return {{sum(builder_, terms, list_of(rel->columns)).rows, {}, rel->columns}};
    }
    if (const auto search = nearest_row_search(builder_.plan.query, rel))
      return changes_up_to_successor(*search);
    Changes found;
    if (rel->is<Union, Aggregate, Window, Order>()) {
      for (const Rel& input : rel->inputs) {
        for (const Change& change : changes(input)) found.push_back({change.rows, change.conditions, {}});
      }
      return found;
    }
    if (rel->inputs.empty()) return found;
    found = changes(rel->inputs[0]);
    for (Change& change : found) pass_through(*rel, change);
    if (rel->inputs.size() < 2) return found;
    for (const Change& right : changes_to_right(*rel)) {
      Change change = seen_from(rel->inputs[0], right);
      change.known = change.known & rel->inputs[0]->columns;
      if (rel->is<Join>()) change.known = change.known | right.known;
      found.push_back(change);
    }
    return found;
  }

  // An as-of join takes the K rows nearest to a value of the outer row. A changed row matters only to the
  // outer rows that have fewer than K others between it and them.
  Changes changes_up_to_successor(const NearestRows& search) {
    const Query& query = builder_.plan.query;
    const Terms terms = derivative(builder_, search.rows);
    if (terms.empty()) return {};
    ColumnSet tied;
    for (const Expr& condition : search.conditions) tied.merge(condition.uses & search.rows->columns);
    const ColumnList own = search.keys + ColumnList{search.order.column};
    const ColumnList changed = builder_.fresh(own.size());
    const SortKeys away{search.order.reversed()};
    const Exprs later = Exprs{before(query, away, {changed.back()}, {own.back()})} +
                        pairwise_equal(query, search.keys, changed);
    Rel rows = sum(builder_, terms, list_of(tied)).rows;
    Map copies;
    for (size_t i = 0; i < own.size(); ++i) copies.columns.push_back({changed[i], reference(own[i])});
    rows = make(copies, {rows});
    const Order kth{.sort = away, .limit = sql("OFFSET {} LIMIT 1", search.count - 1)};
    const ColumnId successor = builder_.compute(
        rows, builder_.scalar(make(kth, {filter(search.rows, later)}), reference(own.back())));
    rows = make(builder_.with("successors", rows, list_of(tied) + ColumnList{successor}));
    const Expr is_last = is_null(reference(successor));
    const Type& type = query.type(own.back());
    Expr short_of = sql("{}{} {} {}{}", search.outer, query.type(search.outer).compare_as,
                        away[0].descending ? type.at_least : type.at_most, successor, type.compare_as);
    short_of.orders = {search.outer, successor};
    return {{filter(rows, {is_last}), search.conditions, {}},
            {filter(rows, {sql("NOT ({})", is_last)}), search.conditions + Exprs{short_of}, {}}};
  }

  static void pass_through(const Node& node, Change& change) {
    if (const auto* filter = node.as<Filter>()) change.require(filter->condition, node.columns);
    const auto* map = node.as<Map>();
    if (map == nullptr) return;
    Map computable = *map;
    std::erase_if(computable.columns, [&](const Computed& c) {
      // NULL padding reuses the number of a column that an operator below has hidden.
      return !(c.value.uses - change.known).empty() || change.rows->columns.contains(c.column);
    });
    if (computable.columns.empty()) return;
    change.rows = make(computable, {change.rows});
    for (const Computed& computed : computable.columns) change.known.insert(computed.column);
  }

  Builder& builder_;
  Rel body_;
  std::vector<Reached> reaches_;
};

// Tells the reached rows from the others, in the stage's table or in its body.
class Test {
 public:
  Test(Builder& builder, const Reached& reached) : builder_(builder), own_(reached.own) {
    ColumnSet columns;
    for (const Expr& condition : reached.conditions) {
      ColumnSet tied = condition.uses & reached.changes->columns;
      (tied.empty() ? own_ : ties_).push_back(condition);
      columns.merge(tied);
    }
    const Rel rows = builder.without_repeats(prune(reached.changes, columns), list_of(columns));
    changes_ = make(builder.with(std::string(kChangedRowsPrefix), rows, list_of(columns)));
    if (std::ranges::any_of(ties_, [](const Expr& tie) { return tie.orders.has_value(); }))
      tie_by_equality(reached.left);
  }

  [[nodiscard]] Rel reached(const Rel& rows) const {
    Rel candidates = filter(semi_join(rows, changes_), own_);
    // The planner can start from the changes only where every tie is an equality.
    Exprs equalities = ties_;
    std::erase_if(equalities, [](const Expr& tie) { return !tie.equates; });
    if (!equalities.empty() && equalities.size() < ties_.size())
      candidates = semi_join(candidates, changes_, equalities);
    return ties_.empty() ? candidates : semi_join(candidates, changes_, ties_);
  }

  [[nodiscard]] Rel not_reached(const Rel& rows) const {
    if (!ties_.empty()) return anti_join(rows, changes_, ties_ + own_);
    const ColumnId any = builder_.fresh();
    return filter(make(Lookup{Lookup::Exists, any}, {rows, changes_}),
                  {sql("({}) IS NOT TRUE", all_of(own_ + Exprs{reference(any)}))});
  }

 private:
  // The planner can drive a semi-join from the changes only by equalities. So a range is first looked up
  // among the stored, the current and the changed rows, and the test becomes whether a row has the same
  // values as one of those.
  void tie_by_equality(const Rel& left) {
    const Query& query = builder_.plan.query;
    ColumnSet compared;
    for (const Expr& tie : ties_) {
      if (tie.orders || tie.equates) compared.merge(tie.uses - changes_->columns);
    }
    const ColumnList columns = list_of(compared);
    if (!left->free.empty() || !((all_of(ties_).uses - changes_->columns) - left->columns).empty() ||
        !(left->columns & changes_->columns).empty())
      return;
    // An outer join's stored rows have the right side's columns too, under the numbers that the changes have.
    ColumnList stored = builder_.stage.columns;
    for (ColumnId& column : stored) column = changes_->columns.contains(column) ? builder_.fresh() : column;
    std::vector<Rel> parts{for_each_row(changes_, filter(make(builder_.stored(stored)), ties_ + own_)),
                           for_each_row(changes_, filter(left, ties_))};
    for (const Term& term : derivative(builder_, left))
      parts.push_back(semi_join(term.rows, changes_, ties_));
    const Rel found = united(columns, parts);
    const ColumnList values = builder_.fresh(columns.size());
    changes_ = renamed(
        builder_.with(std::string(kChangedRowsPrefix), make(Aggregate{columns, {}}, {found}), columns),
        values);
    ties_ = pairwise_equal(query, columns, values);
  }

  Builder& builder_;
  Rel changes_;
  Exprs ties_;
  Exprs own_;  // on the stage's row alone
};

// What stands for the stage's columns in `rows`. A costly one is read from the key's one stored row, unless
// something has changed that it or the row's existence depends on.
inline ColumnList with_stored_values(Builder& builder, Rel& rows) {
  const Stage& stage = builder.stage;
  const Query& query = builder.plan.query;
  const ColumnList key = stage.choice_key.value_or(ColumnList{});
  ColumnList values = stage.columns;
  for (ColumnId& value : values) {
    if (!stage.only_by_key || !builder.circumstances.follows_all_rows || !query.columns[value].costly)
      continue;
    const Stored stored = builder.stored(builder.fresh(stage.columns.size()));
    const ColumnId is_single = builder.fresh();
    const ColumnId old = builder.fresh();
    const Aggregate of_key{{},
                           {{is_single, {"count(*) = 1"}},
                            {old, sql("pgtrickle_store.any_value({})", builder.in_stored(stored, {value}))}}};
    rows = make(
        Join{},
        {rows,
         make(of_key, {filter(make(stored), pairwise_equal(query, key, builder.in_stored(stored, key)))})});
    Expr stands = reference(is_single);
    if (const Rel keys =
            Finder(builder).reached_keys(prune(stage.body, set_of(key + ColumnList{value})), key, true)) {
      const ColumnList changed = builder.fresh(key.size());
      const Rel distinct = rename(make(Aggregate{key, {}}, {keys}), key, changed);
      rows = make(LeftJoin{pairwise_equal(query, key, changed), changed[0]},
                  {rows, make(builder.with(std::string(kChangedRowsPrefix), distinct, changed))});
      stands = sql("{} AND {}", stands, is_null(reference(changed[0])));
    }
    value = builder.compute(rows, sql("CASE WHEN {} THEN {} ELSE {} END", stands, old, value));
  }
  return values;
}

}  // namespace reach

struct Reach : Basics {
  using Basics::Basics;
  static constexpr RuleTraits kTraits{.name = "reach"};

  static bool handles(const Query& /*query*/, const Stage& stage) {
    return stage.body->shape == Shape::Reaching;
  }

  [[nodiscard]] static ColumnSet state_columns(const Stage& stage) {
    ColumnSet columns;
    for (const Node* node : nodes(stage.body)) {
      if (!depends_on_right(*node)) continue;
      columns.merge((uses(node->op) | node->inputs[1]->free) - node->inputs[1]->columns);
      if (const auto* join = node->as<LeftJoin>()) columns.insert(join->marker);
    }
    return columns & stage.body->columns;
  }

  // The stage's own rows are looked up by the columns that its subqueries and outer joins are tied to.
  static void choose_indexes(Plan& plan, Stage& stage) {
    index_inputs(plan, stage);
    if (stage.choice_key) index_stage(plan.query, stage, *stage.choice_key);
    for (const Node* node : nodes(stage.body)) {
      if (!depends_on_right(*node)) continue;
      const ColumnSet left = node->inputs[0]->columns & stage.body->columns;
      const auto* join = node->as<LeftJoin>();
      const bool padded_only =
          join != nullptr && !looks_up_right(*node) && stage.position(join->marker) < stage.columns.size();
      for (const Ties& ties : ties_to(*node, left)) {
        if (!stage.only_by_key)
          index_stage(plan.query, stage, ties.equal, ties.range,
                      padded_only ? std::optional(join->marker) : std::nullopt);
        if (ties.range) index_range(plan, node->inputs[0], ties.equal, *ties.range);
      }
      for (const Node* part : nodes(node->inputs[1])) {
        for (const Probe& probe : probes_within(plan.query, *part)) probe.ask_for_index(plan, false);
      }
    }
  }

  [[nodiscard]] static Cost cost(const Plan& plan, const Stage& stage) {
    for (const Node* node : nodes(stage.body)) {
      if (node->is<Lookup>() && node->inputs[1]->shape == Shape::Linear &&
          std::ranges::any_of(ties_to(*node, node->inputs[0]->columns),
                              [](const Ties& ties) { return ties.range.has_value(); }))
        return {Cost::Group, "all of the rows that an inequality ties to a changed one"};
      for (const Node* part : depends_on_right(*node) ? nodes(node->inputs[1]) : std::vector<const Node*>{}) {
        if (!part->is<Aggregate, Window, Order>()) continue;
        if (!reads_few_rows(plan, *part))
          return {Cost::Group,
                  "for each row that a change reaches, all of the rows that its subquery matches"};
      }
    }
    return {Cost::Change, "the changed rows, and those that they match"};
  }

  static void write_delta(Builder& builder, const Variant& /*variant*/) {
    const Stage& stage = builder.stage;
    std::vector<reach::Test> tests;
    // A row that several changes reach belongs to the first.
    const auto not_reached_so_far = [&](Rel rows) {
      for (const reach::Test& test : tests) rows = test.not_reached(rows);
      return rows;
    };
    for (const reach::Reached& reached : reach::Finder(builder).finish()) {
      const reach::Test test(builder, reached);
      const Stored stored = builder.stored(stage.columns);
      Rel rows = not_reached_so_far(test.reached(reached.body));
      const ColumnList values = reach::with_stored_values(builder, rows);
      builder.add(rows, values);
      builder.remove(not_reached_so_far(test.reached(make(stored))), stored);
      tests.push_back(test);
    }
    if (stage.choice_key) return;
    for (const Term& term : derivative(builder, stage.body))
      builder.add(not_reached_so_far(term.rows), stage.columns, term.weight());
  }

  [[nodiscard]] static std::string explanation(const Stage& /*stage*/) {
    return "rows whose outer join or subquery reaches a changed row are evaluated again";
  }
};

}  // namespace pg_trickle::delta::rules
