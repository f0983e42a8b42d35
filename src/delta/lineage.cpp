#include "pg_trickle/delta/lineage.hpp"

#include "pg_trickle/delta/indexes.hpp"

#include <algorithm>
#include <utility>

namespace pg_trickle::delta {
namespace {

using Arrival = std::function<void(const Scan&, const Derivation&)>;

Derivation into_branch(Derivation derivation, const Union& all, const ColumnList& branch) {
  if (derivation.steps.empty()) return {all.in_branch(branch, derivation.keys)};
  for (const ColumnId column : derivation.needs()) {
    const ColumnId inner = all.in_branch(branch, {column}).at(0);
    if (inner != column) derivation.steps.insert(derivation.steps.begin(), {column, reference(inner)});
  }
  return derivation;
}

void descend(const Rel& rel, Derivation derivation, const Arrival& arrive) {
  const ColumnSet needs = derivation.needs();
  if (needs.empty() || !rel->free.empty() || !std::ranges::includes(rel->columns, needs)) return;
  if (const auto* scan = rel->as<Scan>()) return arrive(*scan, derivation);
  if (const auto* all = rel->as<Union>()) {
    for (size_t i = 0; i < rel->inputs.size(); ++i)
      descend(rel->inputs[i], into_branch(derivation, *all, all->branches[i]), arrive);
    return;
  }
  if (rel->inputs.empty() || rel->is<Recursive>() ||
      (makes_groups(*rel) && !std::ranges::includes(set_of(group_keys(*rel)), needs)))
    return;
  if (const auto* map = rel->as<Map>()) {
    for (const Computed& computed : map->columns) {
      if (!needs.contains(computed.column)) continue;
      if (!computed.value.unstable.empty()) return;
      derivation.steps.insert(derivation.steps.begin(), computed);
    }
  }
  descend(rel->inputs[0], derivation, arrive);
  if (rel->is<Join>()) descend(rel->inputs[1], derivation, arrive);
}

size_t count_scans(const Rel& rel, Input input) {
  size_t count = rel->is<Scan>() && rel->as<Scan>()->input == input ? 1 : 0;
  if (const auto* opaque = rel->as<Generate>(); opaque != nullptr && input.kind == Input::Source)
    count += std::ranges::count(opaque->sources, input.index, &std::pair<int, ColumnList>::first);
  for (const Rel& below : rel->inputs) count += count_scans(below, input);
  return count;
}

// An outer join scans one mention of a table twice.
size_t count_scans_of(const Rel& rel, Input input, const ColumnSet& columns) {
  size_t count =
      rel->is<Scan>() && rel->as<Scan>()->input == input && !(rel->columns & columns).empty() ? 1 : 0;
  for (const Rel& below : rel->inputs) count += count_scans_of(below, input, columns);
  return count;
}

// Nothing unless each of an input's scans was reached, and in the same way.
std::optional<Derivation> agreed_by_all(const std::vector<Derivation>& found, size_t scans) {
  return !found.empty() && found.size() == scans && std::ranges::count(found, found[0]) == std::ssize(found)
             ? std::optional(found[0])
             : std::nullopt;
}

class KeyCheck {
 public:
  explicit KeyCheck(const Plan& plan) : plan_(plan) {}
  std::string why;

  void check(const Rel& rel, ColumnSet columns) {
    columns = columns & rel->columns;
    if (columns.empty() || !seen_.emplace(rel.get(), columns).second) return;
    if (const auto* scan = rel->as<Scan>(); scan != nullptr && scan->input.kind == Input::Stage)
      return check(plan_.stages[scan->input.index].body, columns);
    if (const auto* all = rel->as<Union>()) {
      for (size_t i = 0; i < rel->inputs.size(); ++i)
        check(rel->inputs[i], set_of(all->in_branch(all->branches[i], list_of(columns))));
      return;
    }
    if (rel->is<Recursive>()) why = "comes out of a recursive query";
    if (rel->free.empty() && makes_groups(*rel) &&
        !std::ranges::includes(set_of(group_keys(*rel)), columns)) {
      why = rel->is<Aggregate>() ? "is not among the GROUP BY columns of an aggregate"
            : rel->is<Window>()  ? "is not among the PARTITION BY columns of a window"
                                 : "does not divide the rows of a LIMIT, a rank or a DISTINCT ON";
    }
    if (const auto* map = rel->as<Map>()) {
      for (const Computed& computed : map->columns) {
        if (columns.contains(computed.column)) columns = std::move(columns) | computed.value.uses;
      }
    }
    for (const Rel& input : rel->inputs) check(input, columns);
  }

 private:
  const Plan& plan_;
  std::set<std::pair<const Node*, ColumnSet>> seen_;
};

}  // namespace

ColumnSet Derivation::needs() const {
  ColumnSet columns = set_of(keys);
  std::for_each(steps.rbegin(), steps.rend(), [&](const Computed& step) {
    columns = (columns - ColumnSet{step.column}) | step.value.uses;
  });
  return columns;
}

Lineage trace_keys(const Plan& plan, const ColumnList& outputs) {
  std::map<Input, std::vector<Derivation>> arrivals;
  const auto agreed = [&](Input input) -> std::optional<Derivation> {
    size_t scans = 0;
    for (const Stage& stage : plan.stages) scans += count_scans(stage.body, input);
    return agreed_by_all(arrivals[input], scans);
  };
  Lineage lineage;
  const int last = static_cast<int>(plan.stages.size()) - 1;
  for (int stage = last; stage >= 0; --stage) {
    const auto derivation = stage == last ? Derivation{outputs} : agreed({Input::Stage, stage});
    if (!derivation) continue;
    if (derivation->steps.empty()) lineage.stages[stage] = derivation->keys;
    descend(plan.stages[stage].body, *derivation,
            [&](const Scan& scan, const Derivation& there) { arrivals[scan.input].push_back(there); });
  }
  for (const auto& source : plan.captured) {
    if (const auto derivation = agreed({Input::Source, source.first}))
      lineage.sources[source.first] = *derivation;
    const Input input{Input::Source, source.first};
    const std::vector<Derivation>& found = arrivals[input];
    for (auto each = found.begin(); each != found.end(); ++each) {
      size_t scans = 0;
      for (const Stage& stage : plan.stages) scans += count_scans_of(stage.body, input, each->needs());
      if (std::cmp_equal(std::count(each, found.end(), *each), scans))
        lineage.mentions.emplace_back(source.first, *each);
    }
  }
  return lineage;
}

std::string why_not_key(const Plan& plan, ColumnId output) {
  KeyCheck keys(plan);
  keys.check(plan.stages.back().body, {output});
  const auto is_total = [](const Stage& stage) {
    return makes_groups(*stage.body) && group_keys(*stage.body).empty();
  };
  if (keys.why.empty() && std::ranges::any_of(plan.stages, is_total))
    return "does not divide a total over all rows";
  return keys.why;
}

std::optional<OrderedKey> ordered_key(const Query& query, ColumnId column, const Derivation& derivation) {
  const ColumnSet needs = derivation.needs();
  ColumnId of = derivation.keys.at(0);
  if (!needs.contains(of)) of = query.columns[of].rises_with.value_or(of);
  // A union gives its branch's column another name.
  std::for_each(derivation.steps.rbegin(), derivation.steps.rend(), [&](const Computed& step) {
    if (step.column == of && step.value.uses.size() == 1 && step.value == reference(*step.value.uses.begin()))
      of = *step.value.uses.begin();
  });
  if (needs != ColumnSet{of}) return std::nullopt;
  return OrderedKey{column, of, derivation};
}

std::vector<OrderedKey> ordered_keys(const Query& query, const Rel& rel, const ColumnList& columns,
                                     int source) {
  const Input input{Input::Source, source};
  std::vector<OrderedKey> keys;
  const size_t scans = count_scans(rel, input);
  for (const ColumnId column : columns) {
    std::vector<Derivation> found;
    descend(rel, {{column}}, [&](const Scan& scan, const Derivation& derivation) {
      if (scan.input == input) found.push_back(derivation);
    });
    const auto derivation = agreed_by_all(found, scans);
    if (const auto key = derivation ? ordered_key(query, column, *derivation) : std::nullopt)
      keys.push_back(*key);
  }
  return keys;
}

void index_partition_keys(const Query& query, Stage& stage) {
  for (const Input input : stage.inputs) {
    const auto partitioning =
        input.kind == Input::Source ? query.sources[input.index].partitioning : std::nullopt;
    if (!partitioning) continue;
    for (const OrderedKey& key : ordered_keys(query, stage.body, stage.columns, input.index)) {
      const int attnum = query.columns[key.of].attnum;
      if (attnum != kPartitionAttnum && attnum != partitioning->range_attnum) continue;
      if (stage.row_index.kind != Locator::Columns || stage.row_index.columns[0] != key.column)
        index_stage(query, stage, {}, key.column);
      break;
    }
  }
}

bool deltas_scan(const Plan& plan, int source) {
  return std::ranges::any_of(plan.stages, [&](const Stage& stage) {
    const Rel& rows = stage.body->is<Aggregate>() ? stage.body->inputs[0] : stage.body;
    return count_scans(stage.body, {Input::Source, source}) > 0 &&
           !(stage.rule.traits().adds_up && scan_under(rows) != nullptr);
  });
}

}  // namespace pg_trickle::delta
