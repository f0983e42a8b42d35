#include "pg_trickle/delta/plan.hpp"

#include "pg_trickle/delta/choices.hpp"
#include "pg_trickle/delta/keys.hpp"
#include "pg_trickle/delta/lineage.hpp"
#include "pg_trickle/delta/rewrite.hpp"
#include "pg_trickle/delta/split.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace pg_trickle::delta {
namespace {

// The server's limit for a table.
constexpr size_t kMaxStageColumns = 1600;

void rewrite(Query& query) {
  Rel root = prune(query.root, set_of(query.outputs));
  root = expose_join_keys(query, push_filters_down(root));
  root = bound_ranks(decorrelate_aggregates(query, root));
  root = restrict_extremes(query, separate_aggregates(query, root));
  query.root = divide_by_partition(query, root);
}

void recompute(Stage& stage, const Reason& why, bool always) {
  if (why.empty()) return;
  if (stage.why.empty() || (always && !stage.always)) stage.why = why;
  stage.always = stage.always || always;
}

void read_source(Plan& plan, Stage& stage, int source, const ColumnList& columns) {
  const Reason& uncaptured = plan.query.sources[source].uncaptured;
  recompute(stage, uncaptured, true);
  if (!uncaptured.empty()) return;
  stage.inputs.insert({Input::Source, source});
  std::set<int>& captured = plan.captured[source];
  for (const ColumnId column : columns) captured.insert(plan.query.columns[column].attnum);
}

void find_inputs(Plan& plan, Stage& stage, std::map<int, ColumnSet>& needs) {
  for (const Node* node : nodes(stage.body)) {
    for (const Expr* expr : expressions(node->op)) recompute(stage, expr->unstable, true);
    if (const auto* rows = node->as<Generate>()) {
      recompute(stage, {rows->opaque}, false);
      stage.always = stage.always || rows->clock;
      for (const auto& [source, columns] : rows->sources) read_source(plan, stage, source, columns);
    }
    const auto* scan = node->as<Scan>();
    if (scan == nullptr) continue;
    if (scan->input.kind == Input::Source) {
      read_source(plan, stage, scan->input.index, scan->columns);
    } else {
      stage.inputs.insert(scan->input);
      needs[scan->input.index].merge(set_of(scan->columns));
    }
  }
}

void choose_columns(const Plan& plan, Stage& stage, const ColumnSet& needed, bool is_last) {
  const ColumnSet with_state = needed | stage.rule.state_columns(stage);
  stage.columns = list_of(needed);
  // State in the last stage would call for a second copy of its rows, and weights compute a changed row
  // twice.
  const auto is_costly = [&](ColumnId column) { return plan.query.columns[column].costly; };
  if (is_last && (with_state != needed || std::ranges::any_of(needed, is_costly)))
    take_back_by_key(plan, stage);
  if (!stage.only_by_key) stage.columns = list_of(with_state);
}

// Drops the stages that nothing reads.
void keep_needed_stages(Plan& plan, const std::map<int, ColumnSet>& needs) {
  std::map<int, int> numbers;
  const auto renumbered = [&](Input input) {
    return input.kind == Input::Stage ? Input{Input::Stage, numbers.at(input.index)} : input;
  };
  std::vector<Stage> kept;
  for (const auto& [index, columns] : needs) {
    Stage& stage = plan.stages[index];
    stage.body = transform(stage.body, [&](const Rel& node) {
      const auto* scan = node->as<Scan>();
      return scan != nullptr ? make(Scan{renumbered(scan->input), scan->columns}) : node;
    });
    std::set<Input> inputs;
    for (const Input input : stage.inputs) inputs.insert(renumbered(input));
    stage.inputs = inputs;
    numbers[index] = static_cast<int>(kept.size());
    kept.push_back(std::move(stage));
  }
  plan.stages = std::move(kept);
}

// The stream table holds exactly the query's columns. A last stage that needs more gets a copy after it, and
// a last stage that only copies one that needs no more goes.
void fit_last_stage(Plan& plan) {
  const ColumnList outputs = plan.query.outputs;
  const Stage& last = plan.stages.back();
  const int count = static_cast<int>(plan.stages.size());
  if (set_of(last.columns) != set_of(outputs)) {
    const Input input{Input::Stage, count - 1};
    plan.stages.push_back({.body = make(Scan{input, outputs}), .inputs = {input}});
    plan.stages.back().rule = Rule::choose(plan.query, plan.stages.back());
  } else if (const auto* scan = last.body->as<Scan>(); scan != nullptr &&
                                                       scan->input == Input{Input::Stage, count - 2} &&
                                                       plan.stages[count - 2].columns == last.columns) {
    plan.stages.pop_back();
  }
  plan.stages.back().columns = outputs;
}

// A stage must not stop an ALTER TABLE that a materialized view of the query would let through.
void require_storable(const Plan& plan) {
  std::set<uint32_t> stored_anyway;
  for (ColumnId column = 0; column < std::ssize(plan.query.columns); ++column) {
    const Column& info = plan.query.columns[column];
    if (info.attnum != 0 || std::ranges::count(plan.query.outputs, column) > 0)
      stored_anyway.insert(info.type.tables.begin(), info.type.tables.end());
  }
  for (const Stage& stage : plan.stages) {
    if (stage.columns.size() > kMaxStageColumns)
      throw Unsupported(fmt::format("an intermediate result of more than {} columns", kMaxStageColumns));
    for (const ColumnId column : stage.columns) {
      const Type& type = plan.query.type(column);
      if (!type.storable || !std::ranges::includes(stored_anyway, type.tables))
        throw Unsupported("an intermediate value of type " + type.name);
    }
  }
}

}  // namespace

const std::string& stored_name(const Stage& stage, ColumnId column) {
  return stage.column_names.at(stage.position(column));
}

size_t Stage::position(ColumnId column) const { return std::ranges::find(columns, column) - columns.begin(); }

Plan plan(Query query, const std::vector<std::string>& output_names) {
  Plan result{std::move(query), {}};
  result.as_written = result.query.root;
  rewrite(result.query);
  result.stages = Splitter(result.query).finish();
  const int last = static_cast<int>(result.stages.size()) - 1;
  std::map<int, ColumnSet> needs{{last, set_of(result.query.outputs)}};
  for (int index = last; index >= 0; --index) {
    if (!needs.contains(index)) continue;
    Stage& stage = result.stages[index];
    stage.body = prune(stage.body, needs[index]);
    find_inputs(result, stage, needs);
    stage.rule = Rule::choose(result.query, stage);
    choose_columns(result, stage, needs[index], index == last);
    secure_choices(result, stage);
  }
  keep_needed_stages(result, needs);
  fit_last_stage(result);
  require_storable(result);
  for (Stage& stage : result.stages) {
    for (size_t i = 0; i < stage.columns.size(); ++i) stage.column_names.push_back(fmt::format("s{}", i + 1));
  }
  result.stages.back().column_names = output_names;
  for (Stage& stage : result.stages) {
    choose_locators(result, stage);
    stage.rule.choose_indexes(result, stage);
    index_partition_keys(result.query, stage);
  }
  for (Stage& stage : result.stages)
    std::erase_if(stage.optional_indexes, [&](const Index& index) { return stage.indexes.contains(index); });
  return result;
}

}  // namespace pg_trickle::delta
