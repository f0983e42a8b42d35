#include "pg_trickle/frozen/keys.hpp"

#include <numeric>

#include "pg_trickle/delta/keys.hpp"

namespace pg_trickle::frozen {
namespace {

// Its last stage stands for the stream table, and so finds and orders rows as the compiled one does.
std::optional<analyze::Analysis> opened(const Compiled& compiled) {
  if (compiled.definition.mode != catalog::Mode::Full) return std::nullopt;
  const delta::Stage& table = compiled.plan().stages.back();
  analyze::Analysis analysis = analyze::analyze(compiled.definition.query_view, table.column_names, "");
  delta::Stage& own = analysis.plan.stages.back();
  own.table = table.table;
  for (delta::Locator* locator : {&(own.identity = table.identity), &(own.row_index = table.row_index)}) {
    for (delta::ColumnId& column : locator->columns) column = own.columns.at(table.position(column));
  }
  return analysis;
}

// A source that is a stream table has the key of its query, whether or not it has a constraint.
std::optional<std::vector<int>> key_of(const analyze::Analysis& analysis) {
  std::map<int, std::vector<int>> upstream_keys;
  for (int source = 0; source < std::ssize(analysis.sources); ++source) {
    const auto upstream = catalog::find_definition(analysis.sources[source].relid);
    if (!upstream || upstream->key.empty()) continue;
    const pg::OpenRelation table(upstream->table, AccessShareLock);
    for (int attnum = 1; attnum <= table->rd_att->natts; ++attnum) {
      if (!TupleDescAttr(table->rd_att, attnum - 1)->attisdropped &&
          std::ranges::count(upstream->key, pg::live_position(table->rd_att, attnum)) > 0)
        upstream_keys[source].push_back(attnum);
    }
  }
  const auto key = delta::result_key(analysis.plan, upstream_keys);
  if (!key) return std::nullopt;
  std::vector<int> positions;
  for (const delta::ColumnId column : *key)
    positions.push_back(static_cast<int>(analysis.plan.stages.back().position(column)));
  return positions;
}

}  // namespace

analyze::FrozenWhere condition_of(const catalog::Definition& definition) {
  const pg::OpenRelation view(definition.query_view, AccessShareLock);
  return {definition.frozen_where, view->rd_att};
}

std::optional<std::vector<int>> result_key(const Compiled& compiled) {
  const auto analysis = opened(compiled);
  return key_of(analysis ? *analysis : compiled.analysis);
}

Keys::Keys(Compiled& compiled)
    : opened_(opened(compiled)),
      compiled(compiled),
      analysis(opened_ ? *opened_ : compiled.analysis),
      condition(condition_of(compiled.definition)),
      lineage(refresh::restriction_to(plan, condition).lineage),
      result_key(key_of(analysis)) {
  Assert(GetUserId() == compiled.owner);
}

int Keys::compiled_number(int source) const {
  const std::vector<capture::SourceId>& sources = compiled.analysis.sources;
  return static_cast<int>(std::ranges::find(sources, analysis.sources[source]) - sources.begin());
}

const delta::Node* Keys::find(const std::function<bool(const delta::Node*)>& test) const {
  for (const delta::Stage& stage : plan.stages) {
    const std::vector<const delta::Node*> all = nodes(stage.body);
    if (const auto found = std::ranges::find_if(all, test); found != all.end()) return *found;
  }
  return nullptr;
}

bool Keys::is_row_wise() const {
  return std::ranges::none_of(plan.stages, [](const delta::Stage& stage) {
    return stage.body->shape == delta::Shape::Blocking || stage.is_recomputed();
  });
}

std::vector<int> Keys::row_key() const { return result_key || !is_row_wise() ? identity() : all(); }

std::vector<int> Keys::all() const {
  std::vector<int> positions(plan.stages.back().columns.size());
  std::iota(positions.begin(), positions.end(), 0);
  return positions;
}

delta::ColumnList Keys::comparable(const std::vector<int>& positions) const {
  delta::ColumnList columns;
  for (const int position : positions) {
    const delta::ColumnId column = plan.stages.back().columns.at(position);
    if (!plan.query.type(column).equals.empty()) columns.push_back(column);
  }
  return columns;
}

bool Keys::can_reopen() const {
  return !std::ranges::includes(delta::set_of(identity()), condition.positions());
}

pg::RowExpression Keys::test_changes(int source, const analyze::FrozenWhere& form,
                                     const TupleTableSlot* changes) const {
  const Restriction frozen{
      lineage, [&](const delta::ColumnList& keys) { return form.test_at(keys, refresh::kParameter); }};
  return frozen.on_changes(plan.query, source, changes->tts_tupleDescriptor, TIMESTAMPTZOID);
}

Restriction Keys::frozen_in(const Periods& periods) const {
  const auto predicate = [this, periods](const delta::ColumnList& keys) {
    delta::Exprs alternatives;
    for (const Period period : periods) {
      if (!period) continue;
      // IS TRUE keeps the planner from changing the order of the condition's tests, of which some may fail.
      delta::Exprs tests{delta::sql("{} IS TRUE", condition.at(period.to).test(keys))};
      if (period.from != 0) tests.push_back(refresh::is_outside(condition.at(period.from).test(keys)));
      alternatives.push_back(delta::all_of(tests));
    }
    return delta::sql("({})", delta::any_of(alternatives));
  };
  return {lineage, predicate};
}

// Once some rows are frozen, others can join them only by the test that reads the clock.
Restriction Keys::bounded(Period period) {
  Restriction rows = frozen_in({period});
  if (period.from != 0) rows.bounds = bounds_at(edges(period.from), ">=") + bounds_at(edges(period.to), "<");
  return rows;
}

const refresh::Edges& Keys::edges(TimestampTz time) {
  const auto [entry, is_new] = edges_.try_emplace(time);
  if (const auto threshold = is_new && time != 0 ? condition.clock_threshold(time) : std::nullopt)
    entry->second = refresh::edges_of(analysis, *threshold);
  return entry->second;
}

bool Keys::may_have_rows(Period period) {
  if (!period || period.from == 0) return static_cast<bool>(period);
  if (!condition.advances(period.from, period.to)) return false;
  // A key that counts whole hours, say, has none between most times. Keys can also come from elsewhere.
  const auto unites = [](const delta::Node* node) {
    return node->is<delta::Union>() && node->inputs.size() > 1;
  };
  const refresh::Edges& first = edges(period.from);
  const bool tells_all = first.size() == plan.captured.size() || (!first.empty() && find(unites) == nullptr);
  return first.empty() || !tells_all || first != edges(period.to);
}

std::optional<bool> Keys::has_rows_in(Period period, int source, const analyze::Leaf& partition) {
  if (!may_have_rows(period)) return false;
  if (!edges(period.from).contains(source) || !edges(period.to).contains(source)) return std::nullopt;
  const refresh::Edge& first = edges(period.from).at(source);
  const auto range = std::ranges::find(partition.ranges, plan.query.columns[first.column].attnum,
                                       &analyze::KeyRange::attnum);
  return range == partition.ranges.end() ||
         (range->highest >= first.value && range->lowest < edges(period.to).at(source).value);
}

}  // namespace pg_trickle::frozen
