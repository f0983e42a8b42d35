#include "pg_trickle/refresh/table_refresh.hpp"

#include <ctime>

#include "pg_trickle/analyze/immutability.hpp"
#include "pg_trickle/capture/append.hpp"
#include "pg_trickle/capture/buffer.hpp"
#include "pg_trickle/capture/start.hpp"
#include "pg_trickle/maintenance/at_commit.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/refresh/freezing.hpp"
#include "pg_trickle/refresh/planning.hpp"
#include "pg_trickle/refresh/progress.hpp"
#include "pg_trickle/refresh/queue.hpp"
#include "pg_trickle/refresh/reconcile.hpp"
#include "pg_trickle/refresh/row_security.hpp"
#include "pg_trickle/refresh/source_locks.hpp"
#include "pg_trickle/refresh/stored_rows.hpp"
#include "pg_trickle/refresh/trust.hpp"
#include "pg_trickle/refresh/withdrawal.hpp"
#include "pg_trickle/state/dependencies.hpp"

namespace pg_trickle::refresh {
namespace {

using catalog::Gap;

// The share of a source that must change for AUTO to recompute: before a delta has been timed, and
// regardless.
constexpr double kUntimedShare = 0.15;
constexpr double kOverwhelmingShare = 0.35;

// What planning and cold caches can have added to the delta that was timed.
constexpr double kFirstRunMs = 20;

// How long a refresh waits for the writers that may not have heard of a new capture. It then rebuilds anyway.
constexpr int kWriterPatienceMs = 1000;

void refuse_while_writing(Oid table) {
  if (!is_being_written(table)) return;
  throw pg::Error(ERRCODE_OBJECT_IN_USE,
                  fmt::format("cannot refresh a stream table inside a statement that writes {}",
                              pg::relation_name(table)),
                  "",
                  "Refresh in a statement of its own or in a statement trigger, and close any cursor on that "
                  "table first.");
}

// In one that fires for the statement, or after its rows. Anywhere else a refresh would be as right, but
// would run once for each row and never see the last.
bool may_be_in_trigger_of(Oid table) {
  if (has_changes_in_flight(table)) return true;
  const pg::OpenRelation relation(table, NoLock);
  const TriggerDesc* triggers = relation->trigdesc;
  return triggers != nullptr && PG(DatumGetInt32(DirectFunctionCall1(pg_trigger_depth, 0))) > 0 &&
         std::ranges::any_of(std::span(triggers->triggers, triggers->numtriggers),
                             [](const Trigger& trigger) {
                               return !trigger.tgisinternal && !TRIGGER_FOR_ROW(trigger.tgtype);
                             });
}

// Costs are learnt in these, since time spent waiting for a busy machine says nothing about the next refresh.
double cpu_milliseconds() { return 1000.0 * static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

double milliseconds_since(TimestampTz start) {
  return static_cast<double>(GetCurrentTimestamp() - start) / 1000;
}

ProgressReport::Phase phase_of(const State& state, const Work& work) {
  if (state.gap == Gap{Gap::NotFilled}) return ProgressReport::Create;
  return work.method == Work::Rebuild ? ProgressReport::Rebuild : ProgressReport::Refresh;
}

}  // namespace

TableRefresh::TableRefresh(const catalog::Definition& definition, const Request& request)
    : request_(request) {
  state::require_current_state(definition.table);
  compiled_ = compile(definition);
  state_ = state::find_state(definition.table).value_or(State{definition.table});
  if (!request.scheduled) refuse_while_writing(definition.table);
  if (is_subscribed(definition.table)) lasting_gap_ = {Gap::Subscribed};
  for (const auto& [source, columns] : compiled_->needs) {
    if (!request.scheduled) check_writes_in_progress(source);
    // A table that was rewritten after a snapshot was taken looks empty to it. A second refresh under that
    // snapshot is no wiser.
    if (IsolationUsesXactSnapshot() &&
        (state_.recorded != compiled_->dependencies->digest() || has_other_partitions(source) ||
         (state_.gap && state_.data_timestamp == GetCurrentTransactionStartTimestamp())))
      unwatched_.insert(source);
    // The capture could be stopped, and its buffer emptied, while we read it.
    if (definition.suspended) pg::lock(pg::Lock::Retention, source.relid, ShareLock);
    if (state_.frontier && state_.needs.contains(source)) continue;
    // No committed frontier keeps the buffer for us yet, and an old snapshot may already have lost some.
    pg::lock(pg::Lock::Retention, source.relid, ShareLock);
    if (IsolationUsesXactSnapshot()) unwatched_.insert(source);
  }
  reconcile(*compiled_, state_);
  lock_sources(*compiled_, state_.gap || !state_.frontier || IsolationUsesXactSnapshot());
  // An older snapshot could gain nothing by it.
  if (!IsolationUsesXactSnapshot() && !definition.suspended) prepare_captures();
}

bool TableRefresh::is_current() const { return has_current_partitions(*compiled_); }

// The rest of a running statement's changes are captured after our snapshot has seen them, or are written
// with a command that it has passed. So neither this refresh nor the next can go by deltas.
void TableRefresh::check_writes_in_progress(capture::SourceId source) {
  std::vector<Oid> tables = write_targets(source);
  std::erase_if(tables, [](Oid table) { return !pg::holds_lock(table, RowExclusiveLock, RowExclusiveLock); });
  const bool tolerated = std::ranges::any_of(tables, may_be_in_trigger_of);
  for (const Oid table : tables) {
    if (!tolerated) refuse_while_writing(table);
    if (is_being_written(table) || has_changes_in_flight(table))
      lasting_gap_ = catalog::gap_in(table, Gap::TriggersQueued);
  }
}

bool TableRefresh::has_other_partitions(capture::SourceId source) const {
  const auto partitions = compiled_->dependencies->partitions_of(source.relid, source.only);
  return partitions && !changes::are_remembered(state_.table, source.relid, *partitions);
}

// A capture that is valid before the snapshot is taken makes this rebuild the last.
void TableRefresh::prepare_captures() {
  std::vector<capture::SourceId> awaited;
  for (const auto& [source, columns] : compiled_->needs) {
    const auto capture = capture::find_settled_capture(source);
    if (capture::is_started(capture, columns) && capture->is_valid(columns)) continue;
    if (!maintenance::start_under_own_locks(source, columns)) awaited.push_back(source);
  }
  capture::validate_after_writers(awaited, kWriterPatienceMs);
}

void TableRefresh::rebuild(const Gap& gap) {
  if (work_.method != Work::Rebuild) reason_ = gap.reason();
  work_.method = Work::Rebuild;
}

void TableRefresh::look_at_source(int number) {
  const capture::SourceId source = compiled_->analysis.sources[number];
  const capture::Columns& columns = compiled_->needs.at(source);
  const auto capture = capture::find_settled_capture(source);
  if (!capture::is_started(capture, columns) || !capture->is_valid(columns)) {
    unwatched_.insert(source);
    return rebuild(catalog::gap_in(source.relid, Gap::NotCaptured));
  }
  const auto incomplete = [&](const Gap& gap) {
    if (!capture::buffer_intact(*capture)) unwatched_.insert(source);
    rebuild(gap);
  };
  if (work_.method == Work::Rebuild || !state_.frontier || !capture->covers(columns, *state_.frontier))
    return incomplete(catalog::gap_in(source.relid, Gap::CaptureBeganLater));
  if (IsolationUsesXactSnapshot() && has_other_partitions(source))
    return incomplete(catalog::gap_in(source.relid, Gap::MembersChanged));
  auto changes = changes::open_changes({*capture, columns, *state_.frontier, state_.table,
                                        compiled_->dependencies->partitions_of(source.relid, source.only)});
  const capture::Pending pending = changes->pending();
  if (pending.gap) return incomplete(*pending.gap);
  has_events_ = has_events_ || changes->has_events();
  // What was last computed from current rows may since have been undone, with nothing for capture to see.
  const bool is_unsettled = (reads_unstored_rows_ || state_.always_stale) &&
                            catalog::find_definition(source.relid) &&
                            !sources_followed(*compiled_).contains(source.relid);
  // A partition that came and went leaves no row to apply, but rows may have frozen in between.
  const bool concerns_freezing = work_.freezing != nullptr && changes->has_events();
  if (pending.rows == 0 && !is_unsettled && !concerns_freezing) return;
  work_.changed_sources.emplace(number, std::move(changes));
  pending_rows_ += pending.rows;
  largest_share_ = std::max(largest_share_, changed_share(source, pending.rows));
}

// Where a whole group or input is read, one changed row can cost as much as many.
bool TableRefresh::is_worth_timing() const {
  return pending_rows_ >= (compiled_->reads_whole ? 1 : kSmallChange);
}

void TableRefresh::choose_by_cost() {
  const catalog::Mode mode = compiled_->definition.mode;
  if ((mode != catalog::Mode::Auto && mode != catalog::Mode::Immediate) || !is_worth_timing()) return;
  // Only deltas can keep deletes from the rows that are freezing.
  if (work_.freezing != nullptr && work_.freezing->advances()) return;
  const double delta_ms =
      state_.delta_ms_per_row * static_cast<double>(std::max(pending_rows_, kSmallChange));
  if (largest_share_ >= (delta_ms > 0 ? kOverwhelmingShare : kUntimedShare)) {
    reason_ = fmt::format("recomputing is cheaper: {:.0f}% of a source changed",
                          std::min(largest_share_, 1.0) * 100);
  } else if (delta_ms > state_.recompute_ms + kFirstRunMs) {
    reason_ = fmt::format("recomputing is cheaper: about {:.0f} ms against {:.0f} ms", state_.recompute_ms,
                          delta_ms);
  } else {
    return;
  }
  work_.method = Work::RecomputeChanged;
}

// Deltas must start from a source's stored rows. A recompute takes its current ones instead, at the price of
// one more when the source has stored them. That one goes by the stored rows, or a busy source would never
// let deltas resume.
std::set<Oid> TableRefresh::choose_stored_sources() {
  std::set<Oid> followed = sources_followed(*compiled_);
  if (work_.method == Work::Deltas || compiled_->definition.mode == catalog::Mode::Immediate ||
      work_.freezing != nullptr)
    return followed;
  const bool is_ahead = state_.gap && state_.gap->cause == Gap::UpstreamUnstored;
  for (const Oid table : followed) {
    if (!is_left_behind(table, compiled_->owner) ||
        (is_ahead && state::find_state(table).value_or(State{}).data_timestamp > state_.data_timestamp))
      continue;
    if (!lasting_gap_) lasting_gap_ = catalog::gap_in(table, Gap::UpstreamUnstored);
    rebuild(*lasting_gap_);
    return {};
  }
  return followed;
}

void TableRefresh::find_work() {
  reads_unstored_rows_ = std::ranges::any_of(compiled_->analysis.sources, [&](capture::SourceId source) {
    return catalog::find_definition(source.relid) && !sources_followed(*compiled_).contains(source.relid) &&
           compiled_->definition.mode != catalog::Mode::Immediate &&
           is_left_behind(source.relid, compiled_->owner);
  });
  if (const auto gap = find_gap(*compiled_, state_)) rebuild(*gap);
  if (lasting_gap_) rebuild(*lasting_gap_);
  for (const auto& source : compiled_->plan().captured) look_at_source(source.first);
  capture::note_buffers_read();

  if (work_.method != Work::Deltas) return;
  if (const Oid source = plan_withdrawals(*compiled_, work_)) {
    reason_ = fmt::format("a partition of {} was dropped, detached or truncated", pg::relation_name(source));
    work_.method = Work::RecomputeChanged;
    return;
  }
  choose_by_cost();
}

bool TableRefresh::applied_large_delta(const Done& done) const {
  return work_.method == Work::Deltas && done.recomputed.empty() && pending_rows_ >= kSmallChange;
}

void TableRefresh::learn_costs(const Done& done, double milliseconds) {
  if (work_.method != Work::Deltas) {
    state_.recompute_ms = milliseconds;
    state_.recompute_seconds = milliseconds_since(started_) / 1000;
    // One slow delta must not rule deltas out for good.
    constexpr double kForgetting = 0.9;
    state_.delta_ms_per_row *= kForgetting;
  } else if (done.recomputed.empty() && is_worth_timing()) {
    state_.delta_ms_per_row = milliseconds / static_cast<double>(std::max(pending_rows_, kSmallChange));
  }
}

void TableRefresh::record(const Done& done) {
  const bool first = state_.gap == Gap{Gap::NotFilled};
  const bool differential = work_.method == Work::Deltas && done.recomputed.empty();
  const char* action = !done.ran                                 ? "NO_DATA"
                       : differential                            ? "DIFFERENTIAL"
                       : work_.method == Work::Rebuild && !first ? "REINITIALIZE"
                                                                 : "FULL";
  const std::string reason = done.gap || reason_.empty() ? done.recomputed : reason_;
  catalog::record_history({state_.table, started_, started_, action, "COMPLETED", done.rows, "", reason});
  if (!done.ran) return;
  ++(differential ? state_.differential_refreshes : state_.full_refreshes);
  state_.rows_changed += done.rows.inserted + done.rows.updated + done.rows.deleted;
  state_.refresh_seconds += milliseconds_since(started_) / 1000;
}

void TableRefresh::save_state(const Done& done) {
  if (const std::string why = analyze::find_false_immutable(*compiled_->dependencies); !why.empty())
    lasting_gap_ = {Gap::FalseImmutable, why};
  state_.frontier.emplace(GetActiveSnapshot());
  const std::optional<Gap> gap = lasting_gap_ ? lasting_gap_ : done.gap;
  state_.gap =
      gap || unwatched_.empty() ? gap : catalog::gap_in(unwatched_.begin()->relid, Gap::CaptureBeganLater);
  if (work_.method == Work::Deltas || !done.fault.empty()) state_.fault = done.fault;
  state_.unlogged = compiled_->dependencies->unlogged || compiled_->analysis.implicit.unlogged ||
                    std::ranges::any_of(compiled_->stage_tables, pg::is_unlogged);
  if (work_.method == Work::Rebuild && state_.unlogged) state::plant_crash_sentinel(state_.table);
  if (state_.needs != compiled_->needs) maintenance::narrow_at_commit();
  state_.needs = compiled_->needs;
  remember_dependencies(state_, *compiled_->dependencies, compiled_->analysis.implicit);
  for (const auto& [source, partitions] : compiled_->dependencies->partitions)
    changes::remember_partitions(state_.table, source, *partitions);
  state_.owner = compiled_->owner;
  state_.storage = compiled_->storage;
  // The clock that the query reads, and an old snapshot, both date from the start of the transaction.
  (done.queued ? state_.queued_timestamp : state_.data_timestamp) =
      state_.always_stale || IsolationUsesXactSnapshot() ? GetCurrentTransactionStartTimestamp() : started_;
  save(state_);
  if (!unwatched_.empty() && !compiled_->definition.suspended)
    maintenance::start_captures_at_commit(state_, unwatched_, !gap);
}

Outcome TableRefresh::run(bool asked_for) {
  const catalog::Definition& definition = compiled_->definition;
  const std::vector<delta::Stage>& stages = compiled_->plan().stages;
  RowSecurityCheck security(*compiled_, request_.defining && asked_for);
  if (state_.queued_timestamp != 0 && !find_gap(*compiled_, state_)) {
    if (request_.scheduled) return Outcome::Queued;
    const AsOwner owner(definition);
    while (state_.queued_timestamp != 0) apply_next_batch(*compiled_, state_);
  }
  discard_queue(state_);
  PG(CommandCounterIncrement());
  const pg::UseSnapshot with_upstream_changes(GetActiveSnapshot());
  PG(UpdateActiveSnapshotCommandId());
  const StoredRows own(definition.table);
  const std::unique_ptr<Freezing> freezing = Freezing::of(*compiled_);
  work_.freezing = freezing.get();
  find_work();
  const StoredRows stored(definition.table, choose_stored_sources());
  work_.queue = asked_for && request_.scheduled && definition.progressive;
  const bool always_stale = reads_unstored_rows_ || std::ranges::any_of(stages, &delta::Stage::always);
  if (work_.method != Work::Deltas && request_.before_recompute)
    request_.before_recompute(state_.recompute_seconds);
  const double cpu_before = cpu_milliseconds();
  const bool idle =
      work_.method == Work::Deltas && work_.changed_sources.empty() && !always_stale && !has_events_;
  std::optional<Progress> progress;
  if (!idle) progress.emplace(definition.table, phase_of(state_, work_), stages.size());
  const OnlyPartitions listed(compiled_->dependencies->partitions);
  const Done done = idle ? Done{} : run_stages(*compiled_, work_, request_);
  if (!idle) check_partitions_read(*compiled_);
  security.finish();
  security.remember(work_.method == Work::Rebuild);
  if (freezing) freezing->finish(!request_.scheduled || work_.method == Work::Rebuild);
  if (done.ran || !request_.scheduled) record(done);
  // A table that reads the clock is never idle: only its state can say when the bound was last looked at.
  if (idle) return freezing && freezing->reads_clock() ? Outcome::Refreshed : Outcome::NothingToDo;

  learn_costs(done, cpu_milliseconds() - cpu_before);
  state_.always_stale = always_stale;
  save_state(done);
  if (done.queued) return Outcome::Queued;
  return applied_large_delta(done) ? Outcome::AppliedLargeDelta : Outcome::Refreshed;
}

}  // namespace pg_trickle::refresh
