#include "pg_trickle/refresh/freezing.hpp"

#include "pg_trickle/catalog/watermark.hpp"
#include "pg_trickle/delta/part_sql.hpp"
#include "pg_trickle/pg/countable.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/freshness.hpp"
#include "pg_trickle/refresh/merger.hpp"
#include "pg_trickle/refresh/row_test.hpp"
#include "pg_trickle/refresh/screen.hpp"
#include "pg_trickle/refresh/source_delta.hpp"

namespace pg_trickle::refresh {
namespace {

// Forgetting reads the stages, and state that lingers does no harm.
constexpr int64 kForgetEvery = USECS_PER_MINUTE;

// Rows must not freeze while changes to them wait in a paused or failing table upstream.
TimestampTz time_of_inputs(const catalog::Definition& definition) {
  TimestampTz time = GetCurrentTransactionStartTimestamp();
  for (const Oid table : catalog::upstream_tables(definition)) {
    if (const auto upstream = catalog::find_definition(table))
      time = std::min(time, freshness(*upstream).data_timestamp);
  }
  return time;
}

bool has_extremes(const delta::Stage& stage) {
  const auto* aggregate = stage.body->as<delta::Aggregate>();
  return aggregate != nullptr && std::ranges::any_of(aggregate->calls, &delta::AggregateCall::is_extreme);
}

// False if the rows made it fail.
bool attempt(const std::function<void()>& step) {
  try {
    pg::in_subtransaction(step);
  } catch (const pg::Error& error) {
    if (!pg::is_query_error(error)) throw;
    return false;
  }
  return true;
}

}  // namespace

analyze::FrozenWhere frozen_where(const catalog::Definition& definition) {
  const pg::OpenRelation view(definition.query_view, AccessShareLock);
  const pg::LocalSettings settings;
  settings.set("search_path", "pg_catalog, pg_temp");
  return {definition.frozen_where, view->rd_att};
}

std::unique_ptr<Freezing> Freezing::of(Compiled& compiled, bool advance) {
  if (compiled.definition.frozen_where.empty()) return nullptr;
  const AsOwner owner(compiled.definition);
  return std::make_unique<Freezing>(compiled, advance);
}

Freezing::Freezing(Compiled& compiled, bool advance)
    : compiled_(compiled),
      condition_(frozen_where(compiled.definition)),
      from_(advance ? catalog::find_watermark(compiled.definition)
                    : catalog::find_watermark_on(compiled.definition, GetActiveSnapshot())) {
  delta::ColumnList outputs;
  for (const int position : condition_.positions())
    outputs.push_back(compiled.plan().stages.back().columns.at(position));
  lineage_ = trace_keys(compiled.plan(), outputs);
  if (from_) after_ = before_ = condition_.at(*from_);
  const auto moves = [&](TimestampTz time) { return from_ ? condition_.advances(*from_, time) : time != 0; };
  if (!advance || !moves(GetCurrentTransactionStartTimestamp())) return;
  to_ = time_of_inputs(compiled.definition);
  advances_ = moves(to_);
  if (advances_) after_ = condition_.at(to_);
}

const delta::ColumnList* Freezing::keys_in(size_t stage) const {
  const auto found = lineage_.stages.find(static_cast<int>(stage));
  return found != lineage_.stages.end() ? &found->second : nullptr;
}

delta::Expr Freezing::freezing(const delta::ColumnList& keys) const {
  if (!after_) return {"false"};
  return before_ ? delta::sql("({} AND NOT {})", after_->test(keys), before_->test(keys))
                 : after_->test(keys);
}

std::optional<delta::Expr> Freezing::frozen_afterwards(size_t stage) const {
  return after_ && keys_in(stage) != nullptr ? std::optional(after_->test(*keys_in(stage))) : std::nullopt;
}

std::optional<delta::Expr> Freezing::held(size_t stage) const {
  return held_ && stage + 1 == compiled_.plan().stages.size() ? std::optional(freezing(*keys_in(stage)))
                                                              : std::nullopt;
}

std::optional<delta::Expr> Freezing::left_alone(size_t stage) const {
  if (held(stage)) return frozen_afterwards(stage);
  return before_ && keys_in(stage) != nullptr ? std::optional(before_->test(*keys_in(stage))) : std::nullopt;
}

delta::ColumnList Freezing::held_keys() const {
  const std::vector<delta::Stage>& stages = compiled_.plan().stages;
  return stages.back().unique_key.value_or(*keys_in(stages.size() - 1));
}

delta::Exprs Freezing::bounds(size_t stage, bool for_held) const {
  const std::optional<analyze::FrozenWhere>& frozen = held(stage) && !for_held ? after_ : before_;
  if (!frozen || !frozen->is_threshold() || keys_in(stage) == nullptr) return {};
  const delta::Query& query = compiled_.plan().query;
  delta::Exprs found;
  for (const auto& source : lineage_.sources) {
    const auto key = ordered_key(query, source.second.keys[0], source.second);
    const Oid table = compiled_.analysis.sources[source.first].relid;
    const Oid type =
        key ? PG(get_atttype(table, static_cast<AttrNumber>(query.columns[key->of].attnum))) : InvalidOid;
    if (!key || !pg::is_countable(type)) continue;
    attempt([&] {
      const OfColumn is_live(delta::sql("NOT {}", frozen->test(source.second.keys)), *key, type);
      const auto [least, greatest] = pg::ordinary_values(type);
      const int64 first = pg::first_where(least, greatest, [&](int64 value) { return is_live(value) != 0; });
      if (first > least && is_live.rises_around(first))
        found.push_back(delta::sql("{} OR {} IS NULL", compared(key->of, ">=", first, type), key->of));
    });
  }
  return found;
}

bool Freezing::withdraws_freezing_rows(const Work& work) {
  const delta::Plan& plan = compiled_.plan();
  for (const auto& [stage, parts] : work.withdrawn) {
    if (keys_in(stage) == nullptr) return held_ = true;
    for (const WithdrawnPart& part : parts) {
      const delta::Expr both = delta::all_of({part.rows, freezing(*keys_in(stage))});
      if (pg::select(count_part_sql(plan, plan.stages[stage], both))[0][0] != "0") return true;
    }
  }
  return false;
}

// Sets `rereads` if an update could make a stage look for a new extreme.
void Freezing::sift(int source, changes::Changes& changes, bool& rereads) {
  const delta::Plan& plan = compiled_.plan();
  const Oid table = compiled_.analysis.sources[source].relid;
  const capture::Columns& captured = plan.captured.at(source);
  TupleTableSlot* slot = change_slot(table, captured);
  std::function<bool(TupleTableSlot*)> is_freezing = [](TupleTableSlot*) { return true; };
  const auto derivation = lineage_.sources.find(source);
  const bool told = derivation != lineage_.sources.end();
  if (told) {
    // The columns that it does not need get numbers that no expression has.
    delta::ColumnList columns(captured.size(), static_cast<int>(plan.query.columns.size()));
    for (const delta::ColumnId column : derivation->second.needs())
      columns.at(std::distance(captured.begin(), captured.find(plan.query.columns[column].attnum))) = column;
    is_freezing = [test = on_rows(freezing(derivation->second.keys), slot->tts_tupleDescriptor, columns,
                                  derivation->second.steps)](TupleTableSlot* row) { return test.holds(row); };
  }
  bool loses = false;
  bool updates = false;
  bool complete = false;
  attempt([&] {
    complete = changes.survey(slot, [&](TupleTableSlot* row, changes::Origin origin) {
      const bool removal = DatumGetInt32(row->tts_values[captured.size()]) < 0;
      if ((!removal && !origin.departed) || !is_freezing(row)) return false;
      loses = loses || origin.deleted || origin.departed;
      updates = updates || (removal && !origin.deleted);
      return false;
    });
  });
  rereads = rereads || (updates && std::ranges::any_of(plan.stages, has_extremes));
  // A stream table can make an update of a delete and an insert, of which neither must count alone.
  if (!complete || (!told && !changes.withdrawals().empty()) ||
      (loses && (!told || catalog::find_definition(table)))) {
    held_ = true;
  } else if (loses) {
    sifted_ = true;
    changes.sift([is_freezing](TupleTableSlot* row, changes::Origin origin) {
      if (!origin.deleted && !origin.departed) return true;
      return is_freezing(row) ? !origin.deleted : !origin.departed;
    });
  }
}

void Freezing::survey(const Work& work) {
  if (!advances_ ||
      (!from_ && !pg::may_have_rows(compiled_.definition.table) && work.method == Work::Rebuild))
    return;
  const std::vector<delta::Stage>& stages = compiled_.plan().stages;
  held_ = work.method != Work::Deltas || std::ranges::any_of(stages, [](const delta::Stage& stage) {
            return stage.always && stage.is_recomputed();
          });
  if (held_) return;
  bool rereads = std::ranges::any_of(stages, [](const delta::Stage& stage) {
    return !stage.inputs.empty() && !stage.rule.traits().adds_up;
  });
  sifted_ = withdraws_freezing_rows(work);
  for (const auto& [source, changes] : work.changed_sources) sift(source, *changes, rereads);
  held_ = held_ || (sifted_ && rereads);
}

void Freezing::forget() {
  const delta::Plan& plan = compiled_.plan();
  const AsOwner owner(compiled_.definition);
  const pg::SpiConnection connection;
  PG(CommandCounterIncrement());
  const pg::UseSnapshot with_changes(GetActiveSnapshot());
  PG(UpdateActiveSnapshotCommandId());
  for (size_t stage = 0; stage + 1 < plan.stages.size(); ++stage) {
    const auto frozen = frozen_afterwards(stage);
    if (!frozen) continue;
    Merger merger(compiled_, stage, nullptr, {});
    feed(compiled_, stage, replace_part_sql(plan, plan.stages[stage], *frozen, nullptr), merger);
    merger.finish();
  }
}

void Freezing::finish(bool tidy) {
  if (!advances_) return;
  if (tidy || !from_ || to_ / kForgetEvery != *from_ / kForgetEvery) forget();
  catalog::advance_watermark(compiled_.definition.table, to_);
}

}  // namespace pg_trickle::refresh
