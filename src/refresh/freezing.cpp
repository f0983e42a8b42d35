#include "pg_trickle/refresh/freezing.hpp"

#include <numeric>

#include "pg_trickle/capture/start.hpp"
#include "pg_trickle/catalog/definition_writer.hpp"
#include "pg_trickle/catalog/watermark.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/context.hpp"
#include "pg_trickle/refresh/freshness.hpp"
#include "pg_trickle/refresh/merger.hpp"
#include "pg_trickle/refresh/reconcile.hpp"
#include "pg_trickle/refresh/running_writes.hpp"
#include "pg_trickle/refresh/screen.hpp"
#include "pg_trickle/refresh/source_delta.hpp"
#include "pg_trickle/state/dependencies.hpp"

extern "C" {
#include <access/parallel.h>
}

namespace pg_trickle::refresh {
namespace {

using changes::Origin;

// Forgetting reads the stages, and state that lingers does no harm.
constexpr int64 kForgetEvery = USECS_PER_MINUTE;
// Each slice is a query. Past so many, only a delta that reaches a frozen row makes them worth it.
constexpr size_t kFewSlices = 64;

// Rows must not freeze while changes to them wait in a paused or failing table upstream.
TimestampTz time_of_inputs(const catalog::Definition& definition, TimestampTz time) {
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

std::span<const changes::Withdrawal> withdrawals_of(const changes::ChangeSource* source) {
  const auto* all = dynamic_cast<const changes::Changes*>(source);
  return all != nullptr ? all->withdrawals() : std::span<const changes::Withdrawal>();
}

// Whether the rows of some captured source say by themselves if they meet the condition.
bool is_told(const FrozenKeys& keys, const delta::Plan& plan) {
  return std::ranges::any_of(plan.captured,
                             [&](const auto& source) { return keys.in_source(source.first) != nullptr; });
}

using OpenChanges = std::map<int, std::unique_ptr<changes::Changes>>;

Freezing::Sources sources_in(const OpenChanges& all) {
  Freezing::Sources sources;
  for (const auto& [number, changes] : all) sources[number] = changes.get();
  return sources;
}

// Many gaps spoil only the stages. Nothing if one hides changes, or a column may have changed type since they
// were recorded.
std::optional<OpenChanges> open_buffers(const Compiled& compiled, const State& state) {
  if (!state.frontier || state::lost_unlogged_rows(state)) return std::nullopt;
  const auto changed = state::find_changed_dependency(state, *compiled.dependencies);
  OpenChanges all;
  bool truncated = false;
  for (const auto& [number, columns] : compiled.plan().captured) {
    const capture::SourceId source = compiled.analysis.sources[number];
    const auto capture = capture::find_capture(source);
    const auto partitions = compiled.dependencies->partitions_of(source.relid, source.only);
    if (!capture || !state.needs.contains(source) || !capture::is_started(capture, columns) ||
        !capture->covers(columns, *state.frontier) || (changed && partitions && state.gap))
      return std::nullopt;
    auto changes = changes::open_changes({*capture, columns, *state.frontier, state.table, partitions});
    const changes::Times times = changes->times();
    if (times.has_other_gap || (changes->pending().gap && times.last_truncated == 0)) return std::nullopt;
    truncated = truncated || times.last_truncated != 0;
    all[number] = std::move(changes);
  }
  if (changed && changed->cause != catalog::Gap::Redefined && (!truncated || state.gap)) return std::nullopt;
  return all;
}

}  // namespace

analyze::FrozenWhere frozen_where(const catalog::Definition& definition) {
  const pg::OpenRelation view(definition.query_view, AccessShareLock);
  const pg::LocalSettings settings;
  settings.set("search_path", "pg_catalog, pg_temp");
  return {definition.frozen_where, view->rd_att};
}

bool may_have_lost_rows(const Compiled& compiled) {
  const auto state = state::find_state(compiled.definition.table);
  const auto all = state ? open_buffers(compiled, *state) : std::nullopt;
  return !all || std::ranges::any_of(*all, [](const auto& source) {
    return !source.second->withdrawals().empty() || source.second->times().last_truncated != 0;
  });
}

void reconcile_key(const Compiled& compiled, State& state) {
  auto definition = catalog::find_definition(compiled.definition.table);
  if (!definition) return;
  std::vector<int> key;
  bool logs_erasures = false;
  {
    const AsOwner owner(compiled.definition);
    succeeds([&] { key = result_key(compiled).value_or(key); });
    logs_erasures = !definition->frozen_where.empty() && frozen_where(*definition).holds_by_state();
  }
  ensure_erasure_log(*definition, logs_erasures);
  if (std::exchange(definition->key, key) == key) return;
  catalog::store_properties(*definition);
  if (definition->frozen_where.empty()) return;
  ErasureLog(*definition).clear();
  if (!state.gap && state.frontier) state.gap = {catalog::Gap::PlanChanged};
}

// The times are the latest at which a change came late for a freezing row.
struct Freezing::Findings {
  TimestampTz late = 0;
  TimestampTz lost = 0;     // the change took rows that no record has
  TimestampTz hidden = 0;   // it cannot be undone
  std::set<int> sources{};  // of the first two
  TimestampTz missed = 0;   // one that came in time cannot be seen in the sources
  bool removals = false;    // that came in time
  bool arrivals = false;    // of rows that came in time with their partition
  bool lost_closings = false;

  void note(Period period, int source, TimestampTz& latest, TimestampTz time) {
    if (time <= period.from) return;
    latest = std::max(latest, time);
    sources.insert(source);
  }

  // Of rows that went without a record, by a TRUNCATE or with their partition.
  void note_losses(Freezing& freezing, int source, changes::ChangeSource& changes) {
    const Period period = freezing.period_;
    const changes::Times times = changes.times();
    note(period, source, hidden, times.last_truncated);
    if (changes.pending().oldest < times.last_truncated) note(period, source, missed, times.last_truncated);
    for (const auto& [came, went] : times.unread)
      freezing.doubt({freezing.clamped(came), freezing.clamped(went)});
    Past& past = freezing.past_;
    for (const changes::Withdrawal& gone : withdrawals_of(&changes)) {
      const Period frozen{period.from, freezing.clamped(gone.time)};
      const auto has_rows = past.keys().has_rows_in(frozen, past.number_of(source), gone.leaf);
      if (has_rows.value_or(true)) note(period, source, lost, frozen.to);
      if (has_rows.value_or(false)) note(period, source, missed, frozen.to);
    }
  }
};

std::unique_ptr<Freezing> Freezing::of(Compiled& compiled, bool advance) {
  if (compiled.definition.frozen_where.empty()) return nullptr;
  const AsOwner owner(compiled.definition);
  return std::make_unique<Freezing>(compiled, advance);
}

Freezing::Freezing(Compiled& compiled, bool advance)
    : compiled_(compiled),
      is_refresh_(advance),
      keys_(compiled.analysis, frozen_where(compiled.definition)),
      past_(compiled, keys_.condition()) {
  period_.from = period_.to = (advance ? catalog::find_watermark(compiled.definition)
                                       : catalog::find_watermark_on(compiled.definition, GetActiveSnapshot()))
                                  .value_or(0);
  if (advance) advance_to(GetCurrentTransactionStartTimestamp());
  const std::vector<int> identity = past_.identity();
  shadows_ = period_.from != 0 && !std::ranges::all_of(keys_.condition().positions(), [&](int position) {
               return std::ranges::count(identity, position) > 0;
             });
}

void Freezing::advance_to(TimestampTz time) {
  const auto moves = [&](TimestampTz to) {
    return to > period_.to && (period_.to == 0 || keys_.condition().advances(period_.to, to));
  };
  if (moves(time) && is_refresh_) time = time_of_inputs(compiled_.definition, time);
  if (moves(time)) period_.to = time;
}

// A time within the period at which the same rows are frozen. A bound can fall for a while.
TimestampTz Freezing::clamped(TimestampTz time) const {
  if (time >= period_.to) return period_.to;
  if (time <= period_.from || !keys_.condition().advances(period_.from, time)) return period_.from;
  return keys_.condition().advances(time, period_.to) ? time : period_.to;
}

delta::Expr Freezing::apart(const delta::ColumnList& keys) const {
  return delta::sql("({} OR {})", keys_.frozen_in(guessed_, keys), keys_.frozen_in(derived_, keys));
}

std::optional<delta::Expr> Freezing::left_alone(size_t stage) const {
  const delta::ColumnList* keys = keys_.in_stage(stage);
  if (keys == nullptr || (period_.from == 0 && !guessed_)) return std::nullopt;
  const delta::Expr frozen = keys_.frozen(period_.from, *keys);
  return guessed_ || derived_ ? delta::sql("({} OR {})", frozen, apart(*keys)) : frozen;
}

std::optional<delta::Expr> Freezing::kept_from_withdrawals(size_t stage) const {
  const auto alone = left_alone(stage);
  if (!alone) return std::nullopt;
  return delta::sql("({} OR {})", *alone, keys_.frozen_in(sifted_, *keys_.in_stage(stage)));
}

delta::Exprs Freezing::bounds(size_t stage) {
  if (!keys_.condition().is_threshold() || keys_.in_stage(stage) == nullptr || period_.from == 0) return {};
  delta::Exprs live = not_before(edges_of(compiled_.analysis, keys_.condition().at(period_.from)));
  for (delta::Expr& bound : live) bound = delta::sql("{} OR {} IS NULL", bound, *bound.uses.begin());
  return live;
}

// Returns false if the changes turned out incomplete.
bool Freezing::look_at(int source, changes::ChangeSource& changes, Findings& found) {
  // A parallel query could not go on after the error.
  if (IsInParallelMode() && past_.test_can_fail(source)) return false;
  const capture::SourceId id = compiled_.analysis.sources[source];
  TupleTableSlot* slot = change_slot(id.relid, compiled_.plan().captured.at(source));
  const auto is_frozen = past_.test_for(source, keys_.condition());
  const bool tests_state = keys_.condition().tests_state();
  const auto is_closed =
      tests_state ? past_.test_for(source, keys_.condition().without_bounds()) : std::nullopt;
  const bool closes = tests_state || shadows_ || past_.is_row_wise();
  const bool can_undo = past_.can_undo(source);
  // A stream table's changes bear the time of its refresh, which says nothing of their causes.
  const auto upstream = catalog::find_definition(id.relid);
  const auto note = [&](TimestampTz& latest, TimestampTz time) { found.note(period_, source, latest, time); };
  const auto untold = [&](TupleTableSlot* row, const Origin& origin) {
    if (upstream) return false;
    note(!can_undo          ? found.hidden
         : origin.left != 0 ? found.lost
                            : found.late,
         std::max(origin.time, origin.left));
    note(found.missed, origin.left);
    if (can_undo && origin.left == 0) past_.note_late(source, row, origin);
    return false;
  };
  bool was_frozen = false;
  const auto told = [&](TupleTableSlot* row, const Origin& origin) {
    const auto frozen_at = [&](TimestampTz time) {
      return (*is_frozen)(row, std::clamp(time, period_.from, period_.to));
    };
    const bool for_good = frozen_at(period_.from);
    const bool freezing = !for_good && period_ && frozen_at(period_.to);
    const bool late = for_good || (freezing && !upstream && frozen_at(std::max(origin.time, origin.filled)));
    if (origin.is_removal()) {
      was_frozen = late;
      if (late && tests_state && origin.kind == Origin::Deleted) past_.note_archiving(origin.transaction);
      if (late && shadows_) past_.note_reopening(origin.time);
    } else if (late && (origin.kind == Origin::New ? closes && !was_frozen
                                                   : is_closed && (*is_closed)(row, period_.to))) {
      past_.note_closing(source, row, origin);
    }
    if (!freezing) return false;
    if (upstream && upstream->frozen_where.empty() && origin.is_removal()) {
      // It passes on what retention takes from its own sources.
      const TimestampTz passed_on = origin.time != 0 ? origin.time : period_.to;
      if (frozen_at(passed_on)) {
        note(found.hidden, passed_on);
        reports_guess_ = false;
      }
    }
    found.arrivals = found.arrivals || (origin.filled != 0 && !frozen_at(origin.filled));
    found.removals = found.removals || (!late && origin.is_removal());
    if (!late && origin.left != 0 && frozen_at(origin.left)) {
      note(found.lost, origin.left);
      note(found.missed, origin.left);
    }
    if (!late) return false;
    note(found.late, std::max({origin.time, origin.filled, period_.from + 1}));
    undisturbed_ = false;
    const bool came_late = origin.filled != 0 && frozen_at(origin.filled);
    if (origin.left == 0 && came_late == (origin.kind == Origin::Present))
      past_.note_late(source, row, origin);
    return false;
  };
  found.note_losses(*this, source, changes);
  // A key need not be defined for rows that the query leaves out.
  bool complete = false;
  past_.make_room(source);
  succeeds([&] {
    // A closing outlasts a TRUNCATE of its own table, but not of one that it is joined to.
    if (tests_state && changes.times().last_truncated != 0 &&
        (is_frozen ? !changes.survey_truncated(slot, told) : past_.has_closings()))
      found.lost_closings = true;
    // The next refresh will find those among the changes.
    if (is_frozen && unstored_.contains(id.relid) && upstream->frozen_where.empty() &&
        past_.keys().may_have_rows(period_) && past_.has_unstored_removals(source, period_))
      note(found.hidden, period_.to);
    complete = changes.survey(slot, is_frozen ? changes::Sieve(told) : changes::Sieve(untold));
  });
  return complete;
}

// A rule must not read a source whose delta is sifted, since it would find the late changes there.
bool Freezing::can_sift(const Sources& sources, const Work& work, const Findings& found) {
  if (found.sources.size() != 1 || keys_.in_source(*found.sources.begin()) == nullptr) return false;
  const int source = *found.sources.begin();
  const bool lost = found.lost > period_.from;
  const TimestampTz until = lost ? found.lost : found.late;
  const changes::Times times = sources.at(source)->times();
  if ((times.first_filled < until && (found.arrivals || !times.unread.empty())) ||
      (!lost && (found.removals || shadows_ || !work.withdrawn.empty())))
    return false;
  for (const changes::Withdrawal& gone : withdrawals_of(sources.at(source))) {
    if (keys_.has_rows_in({clamped(gone.time), until}, source, gone.leaf).value_or(false)) return false;
  }
  const std::vector<delta::Stage>& stages = compiled_.plan().stages;
  for (size_t i = 0; i < stages.size(); ++i) {
    if (!stages[i].inputs.contains({delta::Input::Source, source})) continue;
    if (!stages[i].rule.traits().adds_up || (found.removals && has_extremes(stages[i])) ||
        (stages[i].inputs.size() > 1 && sources.size() > 1) || keys_.in_stage(i) == nullptr)
      return false;
  }
  return true;
}

void Freezing::sift(int source, changes::Changes& changes) {
  const auto test = past_.test_for(source, keys_.condition());
  if (!test) return;
  changes.sift([is_frozen = *test, sifted = sifted_](TupleTableSlot* row, const Origin& origin) {
    const auto frozen_at = [&](TimestampTz time) {
      return is_frozen(row, std::clamp(time, sifted.from, sifted.to));
    };
    if (frozen_at(sifted.from) || !frozen_at(sifted.to)) return origin.given;
    return origin.kind != Origin::Present && !frozen_at(origin.time) &&
           (origin.left == 0 || frozen_at(origin.left));
  });
}

// Whatever had committed when the snapshot's newest change was made, the snapshot sees too.
bool Freezing::begin_survey(const Sources& sources) {
  if (!is_refresh_ && period_.from == 0) return false;
  TimestampTz time = GetCurrentTransactionStartTimestamp();
  for (const auto& source : sources) time = std::max(time, source.second->times().newest);
  if (!is_refresh_ || time > GetCurrentTransactionStartTimestamp()) advance_to(time);
  return period_.from != 0 || (period_ && pg::may_have_rows(compiled_.definition.table));
}

void Freezing::survey(const Sources& sources, const Work* deltas, bool hidden) {
  if (!begin_survey(sources)) return;
  const bool freezes = past_.keys().may_have_rows(period_);
  const bool tests_state = keys_.condition().tests_state();
  if (!freezes && !tests_state && !shadows_ && !past_.is_row_wise()) return;
  const bool uncaptured = std::ranges::any_of(
      compiled_.plan().query.sources, [](const delta::Source& source) { return !source.uncaptured.empty(); });
  reports_guess_ = period_.from != 0 && !uncaptured;
  hidden = hidden || !reports_guess_;
  undisturbed_ = deltas != nullptr && deltas->withdrawn.empty();

  // Changes to the other sources matter only to rows that freeze now.
  Findings found;
  bool any_told = false;
  for (const bool told : {true, false}) {
    for (const auto& [source, columns] : compiled_.plan().captured) {
      if (told != (past_.keys().in_source(past_.number_of(source)) != nullptr)) continue;
      any_told = any_told || told;
      if (!hidden && sources.contains(source) && (told || freezes || past_.has_closings()))
        hidden = !look_at(source, *sources.at(source), found);
    }
  }
  const bool can_close = tests_state || shadows_ || (!any_told && past_.is_row_wise());
  unseen_closings_ = can_close && period_.from != 0 && (hidden || !any_told || found.hidden != 0);
  if (period_.from != 0 && keys_.condition().holds_by_state()) {
    knows_erasures_ = ErasureLog(compiled_.definition).is_in_use(GetActiveSnapshot());
    if (is_refresh_ && !knows_erasures_) {
      unseen_closings_ = true;
      undisturbed_ = false;
    }
  }
  if (is_refresh_ && tests_state && period_.from != 0 && !uncaptured && (hidden || found.lost_closings)) {
    pg::warn(
        fmt::format("stream table {} may lack frozen rows", pg::relation_name(compiled_.definition.table)),
        "A gap hides changes to its sources. A row that came to meet frozen_where since the last refresh, "
        "and whose source rows have gone, cannot be derived.",
        "Insert any such rows.");
  }
  if (!freezes) return;

  for (TimestampTz* time : {&found.late, &found.lost, &found.hidden}) {
    *time = clamped(*time);
    if (!past_.keys().may_have_rows({period_.from, *time})) *time = period_.from;
  }
  if (hidden) found.hidden = period_.to;
  const TimestampTz lost = std::max(found.lost, found.hidden);
  sifts_lost_rows_ = lost > period_.from;
  if (deltas != nullptr && found.hidden == period_.from && std::max(lost, found.late) > period_.from &&
      can_sift(sources, *deltas, found)) {
    const int source = *found.sources.begin();
    if (auto* changes = dynamic_cast<changes::Changes*>(sources.at(source))) {
      sifted_ = {period_.from, sifts_lost_rows_ ? lost : found.late};
      sift(source, *changes);
    }
  }
  if (!sifted_) {
    guessed_ = {period_.from, lost};
    doubt({period_.from, clamped(found.missed)});
  }
  derived_ = {std::max(sifted_.to, lost), found.late};
}

void Freezing::survey(const Work& work) {
  if (work.method == Work::Rebuild) return survey_buffers();
  survey(sources_in(work.changed_sources), work.method == Work::Deltas ? &work : nullptr, false);
}

void Freezing::find_unrecorded_changes() {
  for (const auto& [source, columns] : compiled_.needs) {
    const auto upstream = is_refresh_ ? std::nullopt : catalog::find_definition(source.relid);
    if (upstream && upstream->mode == catalog::Mode::Immediate) unstored_.insert(source.relid);
    // A parallel worker cannot see what its leader has in memory.
    in_flight_ = in_flight_ || IsParallelWorker() || find_running_write(source) != InvalidOid;
  }
  // Only the key of a sole source tells a closing from a late change. Any other waits for its record.
  const delta::Plan& plan = past_.plan();
  if (is_refresh_ && !(past_.is_row_wise() && past_.has_key() && plan.captured.size() == 1))
    in_flight_ = false;
}

// Nothing keeps the buffers for a read whose snapshot is older than the last refresh.
void Freezing::survey_buffers() {
  rebuilds_ = true;
  find_unrecorded_changes();
  const auto state = state::find_state(compiled_.definition.table);
  const auto is_seen = [&] {
    const auto seen = state::find_state_on(compiled_.definition.table, GetActiveSnapshot());
    return seen && seen->frontier == state->frontier;
  };
  const auto all = state && (is_refresh_ || is_seen()) ? open_buffers(compiled_, *state) : std::nullopt;
  survey(all ? sources_in(*all) : Sources{}, nullptr, !all);
}

void Freezing::doubt(Period period) {
  if (period.from == 0 || !past_.keys().may_have_rows(period)) return;
  doubted_ = {std::min(doubted_ ? doubted_.from : period.from, period.from),
              std::max(doubted_.to, period.to)};
}

void Freezing::note_recompute() {
  undisturbed_ = false;
  if (sifts_lost_rows_) doubt(sifted_);
  if (sifted_) (sifts_lost_rows_ ? guessed_ : derived_) = std::exchange(sifted_, {});
}

bool Freezing::closes_by_state() const {
  return (unseen_closings_ && !undisturbed_) || ((in_flight_ || !unstored_.empty()) && period_.from != 0 &&
                                                 (shadows_ || keys_.condition().tests_state()));
}

std::vector<int> Freezing::row_key() const {
  if (past_.has_key() || !past_.is_row_wise()) return past_.identity();
  std::vector<int> all(past_.plan().stages.back().columns.size());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

bool Freezing::may_freeze_rows() {
  return past_.keys().may_have_rows(period_) || settles(compiled_.plan().stages.size() - 1);
}

bool Freezing::settles(size_t stage) const {
  return stage + 1 == compiled_.plan().stages.size() &&
         (guessed_ || derived_ || past_.has_closings() || closes_by_state());
}

// A key gets one frozen row at most.
delta::Rel Freezing::unknown(delta::Builder& builder, delta::Rel rows) {
  const delta::ColumnList& columns = builder.stage.columns;
  const delta::ColumnList keys = delta::comparable(builder.plan, row_key());
  settled_->publish("settled");
  closed_->publish("closed");
  for (const char* name : {"settled", "closed"})
    rows = lacking(builder, rows, keys, make(delta::Named{name, columns}), keys);
  const delta::Expr frozen = keys_.frozen(std::max(period_.from, sifted_.to),
                                          *past_.keys().in_stage(builder.plan.stages.size() - 1));
  return lacking(builder, rows, keys, filter(make(builder.stored(columns)), {frozen}), keys);
}

// The columns by which a closed row is matched with the live one that it was. Whatever comes from the
// optional side of a join changes with the condition's columns.
delta::ColumnList Freezing::kept_by_closing() const {
  const delta::Plan& plan = past_.plan();
  std::vector<int> kept = row_key();
  std::erase_if(kept, [&](int position) {
    return !shadows_ && (std::ranges::count(keys_.condition().positions(), position) > 0 ||
                         trace_keys(plan, {plan.stages.back().columns[position]}).sources.empty());
  });
  return delta::comparable(plan, kept);
}

// A frozen row that takes the place of a live one was closed. Any other may be an event that came late.
void Freezing::add_moved_rows() {
  const delta::ColumnList kept = kept_by_closing();
  if (kept.empty()) return;
  const size_t last = past_.plan().stages.size() - 1;
  const delta::ColumnList& conditioned = *past_.keys().in_stage(last);
  const auto moved = [&](delta::Builder& builder) {
    const delta::Rel rows = past_.derive(builder, last, {}, DT_NOEND);
    const delta::Expr is_live =
        delta::sql("NOT {}", keys_.frozen(shadows_ ? period_.from : period_.to, conditioned));
    delta::Rel replaced = filter(make(builder.stored(builder.stage.columns)), {is_live});
    const delta::ColumnList keys = delta::comparable(builder.plan, row_key());
    if (!shadows_) replaced = lacking(builder, replaced, keys, rows, keys);
    return unknown(builder, having(builder, filter(rows, {keys_.frozen(period_.to, conditioned)}), kept,
                                   replaced, kept));
  };
  succeeds([&] { past_.add(moved, *closed_); });
}

// Those that the sources hold and the table lacks, unless the user has erased them.
void Freezing::add_rows_closed_by_state() {
  using delta::operator+;
  const size_t last = past_.plan().stages.size() - 1;
  const delta::ColumnList& columns = past_.plan().stages[last].columns;
  const std::vector<int> key = row_key();
  const delta::ColumnList keys = delta::comparable(past_.plan(), key);
  const auto all_closed = [&](delta::Builder& builder) {
    return filter(past_.derive(builder, last, {}, DT_NOEND),
                  {keys_.condition().without_bounds().test(*past_.keys().in_stage(last))});
  };
  // Where only the unrecorded changes are in question, a row that was closed without them is not new.
  const auto earlier = past_.new_rows();
  if (!unseen_closings_) {
    const InContext stored({.stored = {{compiled_.definition.table, unstored_}}});
    const pg::UseSnapshot before(GetActiveSnapshot());
    if (in_flight_) GetActiveSnapshot()->curcid = FirstCommandId;
    succeeds([&] { past_.add(all_closed, *earlier); });
  }
  earlier->publish("earlier");
  const delta::Rel old_rows = make(delta::Named{"earlier", columns});
  // Without a key, a closed row that was changed looks like one that has just been closed.
  if (!past_.has_key() && earlier->size() > 0) {
    const auto changed = past_.new_rows();
    past_.add(
        [&](delta::Builder& builder) { return lacking(builder, old_rows, keys, all_closed(builder), keys); },
        *changed);
    if (changed->size() > 0) return;
  }
  const auto missing = past_.new_rows();
  past_.add(
      [&](delta::Builder& builder) {
        return unknown(builder, lacking(builder, all_closed(builder), keys, old_rows, keys));
      },
      *missing);
  const ErasureLog log(compiled_.definition);
  if (!knows_erasures_) {
    if (!is_refresh_) return;
    log.begin_use();
    return missing->drain([&](TupleTableSlot* row) { log.add(key_digest(row, key)); });
  }
  if (missing->size() == 0) return;
  const pg::OpenRelation table(compiled_.definition.table, NoLock);
  pg::RowStore digested(pg::numbered_columns(pg::live_columns(table.get()), {{"digest", BYTEAOID}}));
  missing->drain([&](TupleTableSlot* row) { digested.add(row, {key_digest(row, key)}); });
  digested.publish("missing");
  const auto erased = log.digests();
  erased->publish("erased");
  const auto not_erased = [&](delta::Builder& builder) {
    const delta::ColumnList digests = builder.fresh(2);
    return anti_join(make(delta::Named{"missing", columns + delta::ColumnList{digests[0]}}),
                     make(delta::Named{"erased", {digests[1]}}),
                     {delta::sql("{} = {}", digests[0], digests[1])});
  };
  past_.add(not_erased, *closed_);
}

void Freezing::add_closed_rows() {
  const delta::ColumnList keys = delta::comparable(past_.plan(), row_key());
  const auto admit = [&](delta::Builder& builder, delta::Rel rows) {
    rows = filter(rows, {keys_.frozen(period_.to, *past_.keys().in_stage(builder.plan.stages.size() - 1))});
    if (past_.has_key() && !keys.empty()) rows = make(delta::Order{.sort = {}, .keys = keys}, {rows});
    return past_.has_key() || !past_.is_row_wise() ? unknown(builder, rows) : rows;
  };
  try {
    past_.add_closings(admit, *closed_);
  } catch (const pg::Error& error) {
    if (!pg::is_query_error(error)) throw;
  }
  if (!closes_by_state()) return;
  if (shadows_ || !knows_erasures_ || (past_.is_row_wise() && !is_told(past_.keys(), past_.plan())))
    add_moved_rows();
  if (keys_.condition().holds_by_state()) add_rows_closed_by_state();
}

void Freezing::add_sifted_rows(const SiftedDelta& known) {
  using delta::operator+;
  const delta::Plan& plan = past_.plan();
  const delta::Stage& table = plan.stages.back();
  const delta::Expr is_sifted = keys_.frozen_in(guessed_, *past_.keys().in_stage(plan.stages.size() - 1));
  delta::Builder builder(plan, table, table.inputs);
  const delta::Stored stored = builder.stored(table.columns);
  past_.run(builder.query(filter(make(stored), {is_sifted}),
                          delta::references(table.columns + delta::ColumnList{stored.ctid})),
            [&](TupleTableSlot* row) {
              const Datum place = row->tts_values[table.columns.size()];
              if (!known.removes(*reinterpret_cast<ItemPointer>(DatumGetPointer(place))))
                settled_->add(row, {});
            });
  const auto added = past_.new_rows();
  const pg::OpenRelation relation(compiled_.definition.table, NoLock);
  TupleTableSlot* slot = pg::make_slot(pg::live_columns(relation.get()));
  for (MinimalTuple row : known.added) {
    PG(slot_getallattrs(ExecStoreMinimalTuple(row, slot, false)));
    added->add(slot, {});
  }
  added->publish("added");
  past_.add(
      [&](delta::Builder&) {
        return filter(make(delta::Named{"added", table.columns}), {is_sifted});
      },
      *settled_);
}

delta::Settlement Freezing::settle(const std::optional<SiftedDelta>& known) {
  const size_t last = compiled_.plan().stages.size() - 1;
  const size_t own_last = past_.plan().stages.size() - 1;
  if (undisturbed_ && !guessed_ && past_.cuts() > kFewSlices) derived_ = {};
  settled_ = past_.new_rows();
  closed_ = past_.new_rows();
  // The query can fail on rows that are no longer there. Then the stored ones stay.
  const auto or_stored = [&](Period period, const std::function<void()>& derive) {
    try {
      if (period) derive();
    } catch (const pg::Error& error) {
      if (!pg::is_query_error(error)) throw;
      doubt(period);
      const auto stored = [&](delta::Builder& builder) {
        return filter(make(builder.stored(builder.stage.columns)),
                      {keys_.frozen_in(period, *past_.keys().in_stage(own_last))});
      };
      past_.add(stored, *settled_);
    }
  };
  or_stored(guessed_, [&] {
    if (known) return add_sifted_rows(*known);
    const auto state = state::find_state(compiled_.definition.table);
    const bool has_stages = compiled_.definition.mode != catalog::Mode::Full &&
                            (is_refresh_ || (!RecoveryInProgress() && locate_stages(compiled_)));
    if (guess_frozen_rows(past_, guessed_, {has_stages, state && state->frontier}, *settled_) &&
        reports_guess_)
      doubt(guessed_);
  });
  or_stored(derived_, [&] {
    past_.as_frozen(own_last, derived_)->drain([&](TupleTableSlot* row) { settled_->add(row, {}); });
  });
  add_closed_rows();
  settled_->publish("settled");
  closed_->publish("closed");
  const delta::ColumnList& keys = *keys_.in_stage(last);
  return {keys_.frozen(period_.from, keys), apart(keys),
          shadows_ ? std::optional(delta::comparable(compiled_.plan(), past_.identity())) : std::nullopt,
          rebuilds_};
}

void Freezing::release_rows() {
  settled_.reset();
  closed_.reset();
  past_.release_rows();
}

void Freezing::forget() {
  const delta::Plan& plan = compiled_.plan();
  const AsOwner owner(compiled_.definition);
  const pg::SpiConnection connection;
  PG(CommandCounterIncrement());
  const pg::UseSnapshot with_changes(GetActiveSnapshot());
  PG(UpdateActiveSnapshotCommandId());
  for (size_t stage = 0; stage + 1 < plan.stages.size(); ++stage) {
    const delta::ColumnList* keys = keys_.in_stage(stage);
    if (keys == nullptr) continue;
    Merger merger(compiled_, stage);
    feed(compiled_, stage,
         replace_part_sql(plan, plan.stages[stage], keys_.frozen(period_.to, *keys), nullptr), merger);
    merger.finish();
  }
}

void Freezing::finish(bool tidy) {
  if (!period_) return;
  if (period_.from == 0) ErasureLog(compiled_.definition).begin_use();
  if (tidy || period_.to / kForgetEvery != period_.from / kForgetEvery) forget();
  catalog::advance_watermark(compiled_.definition.table, period_.to);
  if (doubted_) catalog::note_doubt(compiled_.definition.table, doubted_.from, doubted_.to);
}

}  // namespace pg_trickle::refresh
