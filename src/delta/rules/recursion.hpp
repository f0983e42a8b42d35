// Recursion: WITH RECURSIVE, whose step is linear in the rows of the step before, as PostgreSQL requires.
//
// Invariant: the stage holds R = base + step(R).
//
// Under UNION ALL, the delta D satisfies D = d(base) + d(step)(old R) + step(D). So the first two terms are
// pushed through the step, netted at each round, until no rows are left. That equation also holds for rows
// that have been moved onto a cycle and support only each other. So the new derivations are first followed
// alone, and must end.
//
// Under UNION, a row on a cycle supports itself, so weights cannot tell whether it has gone. Instead, every
// row that may have depended on a lost derivation is doubted. Then whatever the base or a surviving row
// derives is added, and so on from those. A doubted row that is derived again cancels out.
//
// Either can outgrow the recursion itself, and the first need not end while old and new rows form a cycle.
// Then the stage is recomputed.
#pragma once

#include "basics.hpp"
#include "pg_trickle/delta/derivative.hpp"
#include "pg_trickle/delta/groups.hpp"
#include "pg_trickle/delta/lookups.hpp"

namespace pg_trickle::delta::rules {

class Recursion : public Basics {
 public:
  using Basics::Basics;
  static constexpr RuleTraits kTraits{.name = "recursion"};

  static bool handles(const Query& /*query*/, const Stage& stage) { return stage.body->is<Recursive>(); }

  [[nodiscard]] static ColumnSet state_columns(const Stage& stage) { return stage.body->columns; }

  static void choose_indexes(Plan& plan, Stage& stage) {
    const Recursive& op = *stage.body->as<Recursive>();
    const Union as_stored{op.working.columns, {op.rows.columns}};
    for (const ColumnList& columns : join_columns(stage.body->inputs[1])) {
      if (const ColumnList own = as_stored.in_branch(op.rows.columns, columns); !own.empty())
        index_stage(plan.query, stage, own);
    }
    if (op.keeps_duplicates) return index_inputs(plan, stage);
    stage.identity = stage.row_index = {Locator::KeyHash, op.rows.columns};
    index_inputs(plan, stage, {op.rows.branches[0], op.rows.branches[1]});
    // A doubted row's other derivations are found by the columns that the step hands on.
    if (const ColumnList kept = as_stored.in_branch(op.rows.columns, op.rows.branches[1]); !kept.empty())
      index_stage(plan.query, stage, kept);
  }

  static std::optional<Variant> prepare(const Plan& /*plan*/, const Stage& stage, Steps& steps) {
    // In rows. A round costs about as much as 50, and a little for each row before it.
    int64_t so_far = 0;
    int64_t allowance = 2 * steps.stored_rows() + 10000;
    using Write = void (Derivations::*)();
    const auto close = [&](const char* name, const char* total, Write first, Write next) {
      const auto round = [&](const char* label, Write write) {
        const int64_t rows =
            steps.advance(label, name, total, [&](Builder& builder) { (Derivations(builder).*write)(); });
        allowance -= rows + 50 + (so_far += rows) / 32;
        return rows > 0;
      };
      for (bool more = round("from the changes", first); more && allowance > 0;)
        more = round("from the round before", next);
      return allowance > 0;
    };
    const bool ended =
        stage.body->as<Recursive>()->keeps_duplicates
            ? close(kLost, kDoubted, &Derivations::linked, &Derivations::linked_to_them) &&
                  close(kFound, kDerived, &Derivations::changed, &Derivations::pushed)
            : close(kLost, kDoubted, &Derivations::lost, &Derivations::lost_with_them) &&
                  close(kFound, kDerived, &Derivations::supported, &Derivations::supported_by_them);
    return ended ? std::optional(Variant{0}) : std::nullopt;
  }

  static void write_delta(Builder& builder, const Variant& /*variant*/) {
    const ColumnList& columns = builder.stage.columns;
    const ColumnId weight = builder.fresh();
    builder.add(make(Named{kDerived, columns + ColumnList{weight}}), columns, reference(weight));
    if (!builder.stage.body->as<Recursive>()->keeps_duplicates)
      builder.add(make(Named{kDoubted, columns}), columns, {"-1"});
  }

  [[nodiscard]] static Cost cost(const Plan& /*plan*/, const Stage& /*stage*/) {
    return {Cost::Change, "the changed rows, and those that are derived from them"};
  }

  [[nodiscard]] static std::string explanation(const Stage& /*stage*/) {
    return "changes are pushed through the recursive term until none are left";
  }

 private:
  // The rows of the latest round, and of all rounds.
  static constexpr const char* kFound = "found";
  static constexpr const char* kDerived = "derived";
  static constexpr const char* kLost = "lost";
  static constexpr const char* kDoubted = "doubted";

  // Each public function writes the statement of one kind of round.
  class Derivations {
   public:
    explicit Derivations(Builder& builder)
        : builder_(builder),
          op_(*builder.stage.body->as<Recursive>()),
          base_(builder.stage.body->inputs[0]),
          columns_(op_.rows.columns),
          working_(op_.working.columns) {}

    void changed() {
      for (const Term& term : derivative(builder_, base_)) add(term.rows, 0, term.weight());
      for (const Term& term : derivative(builder_, step(old(working_)))) add(term.rows, 1, term.weight());
    }

    // A derivation is new only if the columns that the step reads are.
    void linked() {
      const Terms terms = derivative(builder_, step(old(working_)));
      if (terms.empty()) return add_distinct(filter(old(columns_), {{"false"}}));
      ColumnSet used;
      for (const Node* node : nodes(builder_.stage.body->inputs[1])) used.merge(uses(node->op));
      const ColumnList read = list_of((used | set_of(op_.rows.branches[1])) & set_of(working_));
      const ColumnList made = op_.rows.branches[1];
      Term all = sum(builder_, terms, list_of(set_of(made + read)));
      const Exprs link = Exprs{{"0"}} + references(read + Union{working_, {}}.in_branch(made, read));
      const ColumnId net = builder_.fresh();
      Aggregate links{
          {builder_.compute(all.rows, sql(R"(pgtrickle_store.image({}) COLLATE "C")", joined(link, ", ")))},
          {{net, sql("sum({})", all.weights[0])}}};
      const ColumnList values = builder_.fresh(made.size());
      for (size_t i = 0; i < made.size(); ++i)
        links.calls.push_back({values[i], sql("pgtrickle_store.any_value({})", made[i])});
      builder_.add(filter(make(links, {all.rows}), {sql("{} > 0", net)}), in_stage_order(values));
    }

    void linked_to_them() { add(step(named(kLost, working_)), 1, {"1"}); }

    void pushed() {
      const ColumnId weight = builder_.fresh();
      add(step(named(kFound, working_, {weight})), 1, reference(weight));
    }

    void lost() { add_distinct(distinct(changed_derivations("<", false))); }

    void lost_with_them() {
      add_distinct(
          among(is_stored(distinct({{step(named(kLost, working_)), 1}}), true), columns_, kDoubted, false));
    }

    void supported() {
      Parts parts = changed_derivations(">", true);
      const std::array sources{base_, step(among(old(working_), working_, kDoubted, false))};
      for (const int branch : {0, 1}) {
        const ColumnList& values = op_.rows.branches[branch];
        const ColumnList fresh = builder_.fresh(columns_.size());
        const Named doubted = builder_.with("wanted", named(kDoubted, fresh), fresh);
        for (const Matches& part : rows_of_groups(builder_, sources[branch], values, doubted))
          parts.emplace_back(part.rows, branch);
      }
      add_distinct(not_surviving(distinct(parts)));
    }

    void supported_by_them() {
      add_distinct(
          among(not_surviving(distinct({{step(named(kFound, working_)), 1}})), columns_, kDerived, false));
    }

   private:
    // Rows of the base (0) or of the step (1).
    using Parts = std::vector<std::pair<Rel, int>>;

    // `columns` stand for the recursion's, in its order.
    [[nodiscard]] ColumnList in_stage_order(const ColumnList& columns) const {
      return op_.rows.in_branch(columns, builder_.stage.columns);
    }
    [[nodiscard]] Rel named(const char* name, const ColumnList& columns, const ColumnList& more = {}) const {
      return make(Named{name, in_stage_order(columns) + more});
    }
    Rel old(const ColumnList& columns) { return make(builder_.stored(in_stage_order(columns))); }

    [[nodiscard]] Rel step(const Rel& working) const {
      return transform(builder_.stage.body->inputs[1],
                       [&](const Rel& node) { return node->is<Named>() ? working : node; });
    }

    void add(const Rel& rows, int branch, const Expr& weight) {
      builder_.add(rows, in_stage_order(op_.rows.branches[branch]), weight);
    }
    void add_distinct(const Rel& rows) { builder_.add(rows, builder_.stage.columns); }

    [[nodiscard]] Rel distinct(const Parts& parts) const {
      Union all{columns_, {}};
      std::vector<Rel> inputs;
      for (const auto& [rows, branch] : parts) {
        all.branches.push_back(op_.rows.branches[branch]);
        inputs.push_back(rows);
      }
      return make(Aggregate{columns_, {}}, {make(all, inputs)});
    }

    // The derivations whose number fell or rose. A row that lost one and gained another may now support
    // itself, so they are netted together with the row that they come from.
    Parts changed_derivations(const char* sign, bool from_survivors) {
      Parts parts;
      for (const int branch : {0, 1}) {
        const Terms terms = derivative(builder_, branch == 0 ? base_ : step(old(working_)));
        if (terms.empty()) continue;
        const ColumnList keys =
            list_of(set_of(op_.rows.branches[branch] + (branch == 0 ? ColumnList{} : working_)));
        const Term all = sum(builder_, terms, keys);
        const ColumnId net = builder_.fresh();
        const Rel rows = filter(make(Aggregate{keys, {{net, sql("sum({})", all.weights[0])}}}, {all.rows}),
                                {sql("{} {} 0", net, sign)});
        parts.emplace_back(branch == 1 && from_survivors ? among(rows, working_, kDoubted, false) : rows,
                           branch);
      }
      return parts;
    }

    Rel among(const Rel& rows, const ColumnList& columns, const char* name, bool wanted) {
      const ColumnList others = builder_.fresh(columns.size());
      return (wanted ? semi_join : anti_join)(rows, named(name, others),
                                              {same_group(builder_.plan.query, columns_, columns, others)});
    }

    Rel stored_twin(const ColumnList& twin) {
      return filter(old(twin), {same_group(builder_.plan.query, columns_, twin, columns_)});
    }

    Rel is_stored(const Rel& rows, bool wanted) {
      return (wanted ? semi_join : anti_join)(rows, fence(stored_twin(builder_.fresh(columns_.size()))), {});
    }

    Rel not_surviving(const Rel& rows) {
      const Rel candidates = make(builder_.with("candidates", rows, columns_));
      return united(columns_, {among(candidates, columns_, kDoubted, true), is_stored(candidates, false)});
    }

    Builder& builder_;
    const Recursive& op_;
    Rel base_;
    ColumnList columns_;
    ColumnList working_;
  };
};

}  // namespace pg_trickle::delta::rules
