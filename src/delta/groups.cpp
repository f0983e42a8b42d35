#include "pg_trickle/delta/groups.hpp"

#include <algorithm>

#include "pg_trickle/delta/indexes.hpp"

namespace pg_trickle::delta {

std::optional<int> stage_holding_keys(const Node& node) {
  const Scan* scan = scan_under(node.inputs[0]);
  const bool holds = scan != nullptr && scan->input.kind == Input::Stage && !group_keys(node).empty() &&
                     std::ranges::includes(set_of(scan->columns), set_of(group_keys(node)));
  return holds ? std::optional(scan->input.index) : std::nullopt;
}

void index_groups(Plan& plan, const Stage& stage) {
  const ColumnList& keys = group_keys(*stage.body);
  if (const auto below = stage_holding_keys(*stage.body))
    return index_stage_by_hash(plan.stages[*below], keys);
  index_inputs(plan, stage, {keys});
}

void rederive_groups(Builder& builder, const Named& affected,
                     const std::function<Rel(const Rel&)>& evaluate) {
  const Query& query = builder.plan.query;
  const Node& top = *builder.stage.body;
  const ColumnList& keys = group_keys(top);
  const ColumnList sought = builder.fresh(keys.size());
  const Rel groups = renamed(affected, sought);
  // An aggregate without keys has a row even for no input, so the test for any group stands above it too.
  const auto add = [&](const Rel& rows, const Rel& any) {
    builder.add(semi_join(evaluate(rows), any), builder.stage.columns);
  };
  const Expr same = same_group(query, keys, keys, sought);
  if (keys.empty()) return add(semi_join(top.inputs[0], groups), groups);
  if (stage_holding_keys(top)) return add(filter(make(Join{}, {groups, top.inputs[0]}), {same}), groups);
  // In a source, groups with a NULL in their key are matched apart, so that the others can use indexes and
  // hashing.
  Exprs equalities;
  Exprs nulls;
  Exprs sought_nulls;
  for (size_t i = 0; i < keys.size(); ++i) {
    equalities.push_back(equal(query.type(keys[i]), reference(keys[i]), reference(sought[i])));
    nulls.push_back(is_null(reference(keys[i])));
    sought_nulls.push_back(is_null(reference(sought[i])));
  }
  add(semi_join(semi_join(top.inputs[0], groups), groups, equalities), groups);
  const Rel with_nulls = filter(groups, {any_of(sought_nulls)});
  add(semi_join(filter(semi_join(top.inputs[0], with_nulls), {any_of(nulls)}), groups, {same}), with_nulls);
}

}  // namespace pg_trickle::delta
