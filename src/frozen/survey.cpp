#include "pg_trickle/frozen/survey.hpp"

#include "pg_trickle/catalog/watermark.hpp"
#include "pg_trickle/frozen/erasures.hpp"
#include "pg_trickle/frozen/ignored.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/storage.hpp"
#include "pg_trickle/refresh/assess.hpp"
#include "pg_trickle/refresh/freshness.hpp"
#include "pg_trickle/refresh/running_writes.hpp"
#include "pg_trickle/refresh/source_delta.hpp"
#include "pg_trickle/state/state.hpp"

extern "C" {
#include <access/parallel.h>
}

namespace pg_trickle::frozen {
namespace {

using changes::Extent;
using changes::Origin;
using Sources = decltype(refresh::Work::changed_sources);

bool rereads_at_removals(const delta::Stage& stage) {
  const auto* aggregate = stage.body->as<delta::Aggregate>();
  return aggregate != nullptr && std::ranges::any_of(aggregate->calls, [](const delta::AggregateCall& call) {
           return call.is_extreme() || call.combines();
         });
}

// Many gaps spoil only the stages. Nothing if one hides changes, or a column may have changed type since they
// were recorded.
std::optional<Sources> open_buffers(const Compiled& compiled, const std::optional<state::State>& state) {
  if (!state || !state->frontier || state::lost_unlogged_rows(*state)) return std::nullopt;
  const auto changed = state::find_changed_dependency(*state, *compiled.dependencies);
  refresh::Assessment found = assess(compiled, *state, refresh::Buffers::DespiteGaps);
  Sources all;
  bool truncated = false;
  for (const auto& [number, columns] : compiled.plan().captured) {
    const capture::SourceId id = compiled.analysis.sources[number];
    refresh::Assessment::Source& source = found.sources.at(id);
    if (!source.changes || (changed && state->gap && compiled.dependencies->partitions_of(id.relid, id.only)))
      return std::nullopt;
    const changes::Times times = source.changes->times();
    if (times.has_other_gap || (source.pending.gap && times.last_truncated == 0)) return std::nullopt;
    truncated = truncated || times.last_truncated != 0;
    all[number] = std::move(source.changes);
  }
  if (changed && changed->cause != catalog::Gap::Redefined && (!truncated || state->gap)) return std::nullopt;
  return all;
}

void advance(Survey& survey, TimestampTz time) {
  TimestampTz& end = survey.period.to;
  const auto moves = [&] {
    return time > end && (end == 0 || survey.past.keys.condition.advances(end, time));
  };
  if (!moves()) return;
  // Rows must not freeze while changes to them wait in a paused or failing table upstream.
  for (const Oid table : catalog::upstream_tables(survey.past.keys.compiled.definition)) {
    if (const auto upstream = survey.is_refresh ? catalog::find_definition(table) : std::nullopt)
      time = std::min(time, refresh::freshness(*upstream).data_timestamp);
  }
  if (moves()) end = time;
}

// Whether a test of the source's changes could fail on a row that the query leaves out.
bool test_can_fail(const Keys& keys, int source) {
  const delta::Query& query = keys.plan.query;
  const auto can_fail = [&](const delta::Computed& step) {
    const bool renames =
        step.value.uses.size() == 1 && step.value.sql == delta::name(*step.value.uses.begin());
    return !renames && !query.columns[step.column].monotone;
  };
  const auto filters = [](const delta::Node* node) {
    return node->is<delta::Filter>() || node->inputs.size() > 1;
  };
  return keys.is_in(source) && std::ranges::any_of(nodes(query.root), filters) &&
         (keys.condition.computes() || std::ranges::any_of(keys.lineage.sources.at(source).steps, can_fail));
}

// Sources are numbered as in the plan of the Keys.
class Surveyor {
 public:
  explicit Surveyor(Survey& survey) : survey_(survey) {}

  // `sources` is null if a gap hides the changes, and `deltas` unless they are going to be applied.
  void run(const Sources* sources, const refresh::Work* deltas) {
    for (int source = 0; sources != nullptr && source < std::ssize(keys_.analysis.sources); ++source) {
      const auto changed = sources->find(keys_.compiled_number(source));
      if (changed != sources->end()) sources_[source] = changed->second.get();
    }
    if (!begin()) return;
    for (const auto& [source, changes] : sources_) {
      if (survey_.is_refresh && period_.from != 0 && keys_.is_in(source) && past_.can_undo(source))
        count_ignored_changes(keys_, {source, *changes, period_, may_close()});
    }
    const bool freezes = keys_.may_have_rows(period_);
    if (!freezes && !may_close()) return;
    const bool uncaptured =
        std::ranges::any_of(compiled_.plan().query.sources,
                            [](const delta::Source& source) { return !source.uncaptured.empty(); });
    survey_.reports_guess = period_.from != 0 && !uncaptured;
    survey_.undisturbed = deltas != nullptr && deltas->withdrawn.empty();
    bool is_gap = sources == nullptr || !survey_.reports_guess;
    // Changes to the other sources matter only to rows that freeze now.
    for (const bool has_keys : {true, false}) {
      for (const auto& [source, changes] : sources_) {
        if (!is_gap && has_keys == keys_.is_in(source) && (has_keys || freezes || past_.has_closings()))
          is_gap = !look_at(source, *changes);
      }
    }
    if (period_.from != 0) judge_closings(is_gap, uncaptured);
    if (freezes) divide_period(is_gap, deltas);
  }

 private:
  // Whatever had committed when the snapshot's newest change was made, the snapshot sees too.
  bool begin() {
    if (!survey_.is_refresh && period_.from == 0) return false;
    TimestampTz time = GetCurrentTransactionStartTimestamp();
    for (const auto& source : sources_) time = std::max(time, source.second->times().newest);
    if (!survey_.is_refresh || time > GetCurrentTransactionStartTimestamp()) advance(survey_, time);
    return period_.from != 0 || (period_ && pg::may_have_rows(compiled_.definition.table));
  }

  [[nodiscard]] bool may_close() const { return tests_state_ || survey_.shadows || keys_.is_row_wise(); }

  // A time within the period at which the same rows are frozen. A bound can fall for a while.
  [[nodiscard]] TimestampTz clamped(TimestampTz time) const {
    if (time >= period_.to) return period_.to;
    if (time <= period_.from || !keys_.condition.advances(period_.from, time)) return period_.from;
    return keys_.condition.advances(time, period_.to) ? time : period_.to;
  }

  void note(int source, TimestampTz& latest, TimestampTz time) {
    if (time <= period_.from) return;
    latest = std::max(latest, time);
    late_sources_.insert(source);
  }

  // Of rows that went without a record, by a TRUNCATE or with their partition.
  void note_losses(int source, const changes::Changes& changes) {
    const changes::Times times = changes.times();
    note(source, hidden_, times.last_truncated);
    if (changes.pending().oldest < times.last_truncated) note(source, missed_, times.last_truncated);
    for (const auto& [came, went] : times.unread) survey_.doubt({clamped(came), clamped(went)});
    for (const changes::Withdrawal& gone : changes.withdrawals()) {
      const Period frozen{period_.from, clamped(gone.time)};
      const auto has_rows = keys_.has_rows_in(frozen, source, gone.leaf);
      if (has_rows.value_or(true)) note(source, lost_, frozen.to);
      if (has_rows.value_or(false)) note(source, missed_, frozen.to);
    }
  }

  // Whether an IMMEDIATE source has yet to store the removal of a row that goes to a freezing one.
  bool has_unstored_removals(int source) {
    Table& table = past_.table;
    const Oid upstream = keys_.analysis.sources[source].relid;
    if (!survey_.unstored.contains(upstream) || !keys_.may_have_rows(period_)) return false;
    Rel rows = past_.behind(period_, source);
    const ColumnList hash{
        table.builder().compute(rows, hash_of(delta::Locator::RowHash, delta::list_of(rows->columns)))};
    const std::string hashes = table.query(rows, hash);
    pg::RowStore stored(pg::numbered_columns(PG(CreateTemplateTupleDesc(0)), {{"hash", INT8OID}}));
    {
      const refresh::InContext as_stored({.stored = {{compiled_.definition.table, {upstream}}}});
      table.run(hashes, [&](TupleTableSlot* row) { stored.add(row, {}); });
    }
    stored.publish("stored_upstream");
    const delta::Expr removed{fmt::format("TABLE stored_upstream EXCEPT ALL ({})", hashes)};
    return stored.size() > 0 && table.any(make(delta::Generate{removed, hash}));
  }

  [[nodiscard]] TupleTableSlot* slot_for(int source) const {
    return refresh::change_slot(keys_.analysis.sources[source].relid, keys_.captured(source));
  }

  [[nodiscard]] pg::RowExpression test(int source, const analyze::FrozenWhere& form) const {
    return keys_.test_changes(source, form, slot_for(source));
  }

  // For a source whose rows tell their keys. A stream table's changes bear the time of its refresh, which
  // says nothing of their causes.
  changes::ChangeSource::Visitor by_keys(int source, bool is_upstream, bool passes_on_losses) {
    const auto is_closed =
        tests_state_ ? std::optional(test(source, keys_.condition.without_bounds())) : std::nullopt;
    return [=, this, is_frozen = test(source, keys_.condition), may_close = may_close(), was_frozen = false](
               TupleTableSlot* row, const Origin& origin) mutable {
      const auto frozen_at = [&](TimestampTz time) {
        return is_frozen.holds(row, std::clamp(time, period_.from, period_.to));
      };
      const bool for_good = frozen_at(period_.from);
      const bool freezing = !for_good && period_ && frozen_at(period_.to);
      const bool late =
          for_good || (freezing && !is_upstream && frozen_at(std::max(origin.time, origin.filled)));
      if (origin.is_removal()) {
        was_frozen = late;
        if (late && tests_state_ && origin.kind == Origin::Deleted) past_.note_archiving(origin.transaction);
        if (late && survey_.shadows) past_.note_reopening(origin.time);
      } else if (late && (origin.kind == Origin::New ? may_close && !was_frozen
                                                     : is_closed && is_closed->holds(row, period_.to))) {
        past_.note_closing(source, row, origin);
      }
      if (!freezing) return;
      const TimestampTz passed_on = origin.time != 0 ? origin.time : period_.to;
      if (passes_on_losses && origin.is_removal() && frozen_at(passed_on)) {
        note(source, hidden_, passed_on);
        survey_.reports_guess = false;
      }
      arrivals_ = arrivals_ || (origin.filled != 0 && !frozen_at(origin.filled));
      removals_ = removals_ || (!late && origin.is_removal());
      if (!late && origin.left != 0 && frozen_at(origin.left)) {
        note(source, lost_, origin.left);
        note(source, missed_, origin.left);
      }
      if (!late) return;
      note(source, late_, std::max({origin.time, origin.filled, period_.from + 1}));
      survey_.undisturbed = false;
      const bool came_late = origin.filled != 0 && frozen_at(origin.filled);
      if (origin.left == 0 && came_late == (origin.kind == Origin::Present))
        past_.note_late(source, row, origin);
    };
  }

  // Returns false if the changes turned out incomplete.
  bool look_at(int source, const changes::Changes& changes) {
    // A parallel query could not go on after the error.
    if (IsInParallelMode() && test_can_fail(keys_, source)) return false;
    const bool can_undo = past_.can_undo(source);
    const bool has_keys = can_undo && keys_.is_in(source);
    const auto upstream = catalog::find_definition(keys_.analysis.sources[source].relid);
    // What retention takes from its own sources.
    const bool passes_on_losses = upstream && upstream->frozen_where.empty();
    const auto by_time = [&](TupleTableSlot* row, const Origin& origin) {
      if (upstream) return;
      TimestampTz& latest = !can_undo ? hidden_ : origin.left != 0 ? lost_ : late_;
      note(source, latest, std::max(origin.time, origin.left));
      note(source, missed_, origin.left);
      if (can_undo && origin.left == 0) past_.note_late(source, row, origin);
    };
    const auto visit = has_keys ? by_keys(source, upstream.has_value(), passes_on_losses) : by_time;
    note_losses(source, changes);
    TupleTableSlot* slot = slot_for(source);
    past_.make_room(source, slot->tts_tupleDescriptor);
    // A key need not be defined for rows that the query leaves out.
    bool complete = false;
    pg::succeeds([&] {
      // A closing outlasts a TRUNCATE of its own table, but not of one that it is joined to.
      if (tests_state_ && changes.times().last_truncated != 0 &&
          (has_keys ? !changes.read(slot, Extent::Truncated, visit) : past_.has_closings()))
        lost_closings_ = true;
      // The next refresh will find those among the changes.
      if (has_keys && passes_on_losses && has_unstored_removals(source)) note(source, hidden_, period_.to);
      complete = changes.read(slot, Extent::History, visit);
    });
    return complete;
  }

  void judge_closings(bool is_gap, bool uncaptured) {
    const bool has_keys = !keys_.lineage.sources.empty();
    survey_.unseen_closings =
        has_keys ? (tests_state_ || survey_.shadows) && (is_gap || hidden_ != 0) : may_close();
    if (keys_.condition.holds_by_state())
      survey_.knows_erasures = ErasureLog(compiled_.definition).is_in_use(GetActiveSnapshot());
    if (!survey_.is_refresh) return;
    if (!survey_.knows_erasures) {
      survey_.unseen_closings = true;
      survey_.undisturbed = false;
    }
    if (!tests_state_ || uncaptured || !(is_gap || lost_closings_)) return;
    pg::warn(
        fmt::format("stream table {} may lack frozen rows", pg::final_name(compiled_.definition.table)),
        "A gap hides changes to its sources. A row that came to meet frozen_where since the last refresh, "
        "and whose source rows have gone, cannot be derived. Without a key, nor can one that might be an "
        "earlier frozen row with new values.",
        "Insert any such rows.");
  }

  void divide_period(bool is_gap, const refresh::Work* deltas) {
    for (TimestampTz* time : {&late_, &lost_, &hidden_}) {
      *time = clamped(*time);
      if (!keys_.may_have_rows({period_.from, *time})) *time = period_.from;
    }
    if (is_gap) hidden_ = period_.to;
    const TimestampTz lost = std::max(lost_, hidden_);
    survey_.filters_lost_rows = lost > period_.from;
    const Period late{period_.from, survey_.filters_lost_rows ? lost : late_};
    if (deltas != nullptr && hidden_ == period_.from && late && can_filter(late, *deltas)) {
      filter_changes(*late_sources_.begin(), survey_.filtered = late);
    } else {
      survey_.guessed = {period_.from, lost};
      survey_.doubt({period_.from, clamped(missed_)});
    }
    survey_.derived = {std::max(survey_.filtered.to, lost), late_};
  }

  // A rule must not read a source whose delta is filtered, since it would find the late changes there.
  bool can_filter(Period late, const refresh::Work& work) {
    if (late_sources_.size() != 1 || !keys_.is_in(*late_sources_.begin()) ||
        compiled_.definition.mode == catalog::Mode::Full)
      return false;
    const int source = *late_sources_.begin();
    const changes::Times times = sources_.at(source)->times();
    if ((times.first_filled < late.to && (arrivals_ || !times.unread.empty())) ||
        (!survey_.filters_lost_rows && (removals_ || survey_.shadows || !work.withdrawn.empty())))
      return false;
    for (const changes::Withdrawal& gone : sources_.at(source)->withdrawals()) {
      if (keys_.has_rows_in({clamped(gone.time), late.to}, source, gone.leaf).value_or(false)) return false;
    }
    for (int i = 0; i < std::ssize(keys_.plan.stages); ++i) {
      const delta::Stage& stage = keys_.plan.stages[i];
      if (!stage.inputs.contains({delta::Input::Source, source})) continue;
      if (!stage.rule.traits().adds_up || (removals_ && rereads_at_removals(stage)) ||
          (stage.inputs.size() > 1 && sources_.size() > 1) || !keys_.lineage.stages.contains(i))
        return false;
    }
    return true;
  }

  void filter_changes(int source, Period late) {
    sources_.at(source)->keep_only(
        [late, is_frozen = test(source, keys_.condition)](TupleTableSlot* row, const Origin& origin) {
          const auto frozen_at = [&](TimestampTz time) {
            return is_frozen.holds(row, std::clamp(time, late.from, late.to));
          };
          if (frozen_at(late.from) || !frozen_at(late.to)) return origin.in_delta;
          return origin.kind != Origin::Present && !frozen_at(origin.time) &&
                 (origin.left == 0 || frozen_at(origin.left));
        });
  }

  Survey& survey_;
  Past& past_ = survey_.past;
  Keys& keys_ = past_.keys;
  const Compiled& compiled_ = past_.keys.compiled;
  const Period& period_ = survey_.period;
  const bool tests_state_ = keys_.condition.tests_state();
  std::map<int, changes::Changes*> sources_;

  // The latest times at which a change came late for a freezing row.
  TimestampTz late_ = 0;
  TimestampTz lost_ = 0;    // it took rows that no record has
  TimestampTz hidden_ = 0;  // it cannot be undone
  TimestampTz missed_ = 0;  // one that came in time cannot be seen in the sources
  std::set<int> late_sources_;
  bool removals_ = false;  // that came in time
  bool arrivals_ = false;  // of rows that came in time with their partition
  bool lost_closings_ = false;
};

}  // namespace

bool may_have_lost_rows(const Compiled& compiled) {
  const auto all = open_buffers(compiled, state::find_state(compiled.definition.table));
  return !all || std::ranges::any_of(*all, [](const auto& source) {
    return !source.second->withdrawals().empty() || source.second->times().last_truncated != 0;
  });
}

Survey::Survey(Past& past, bool is_refresh) : past(past), is_refresh(is_refresh) {
  const catalog::Definition& definition = past.keys.compiled.definition;
  period.from = period.to = (is_refresh ? catalog::find_watermark(definition)
                                        : catalog::find_watermark_on(definition, GetActiveSnapshot()))
                                .value_or(0);
  if (is_refresh) advance(*this, GetCurrentTransactionStartTimestamp());
  shadows = period.from != 0 && past.keys.can_reopen();
}

void Survey::run(const refresh::Work& work) {
  const Compiled& compiled = past.keys.compiled;
  Assert(GetUserId() == compiled.owner && ActiveSnapshotSet());
  rebuilds = work.method == refresh::Work::Rebuild;
  if (!rebuilds)
    return Surveyor(*this).run(&work.changed_sources, work.method == refresh::Work::Deltas ? &work : nullptr);
  for (const auto& [source, columns] : compiled.needs) {
    const auto upstream = is_refresh ? std::nullopt : catalog::find_definition(source.relid);
    if (upstream && upstream->mode == catalog::Mode::Immediate) unstored.insert(source.relid);
    // A parallel worker cannot see what its leader has in memory.
    in_flight = in_flight || IsParallelWorker() || refresh::find_running_write(source) != InvalidOid;
  }
  // Only the key of a sole source tells a closing from a late change. Any other waits for its record.
  if (is_refresh && !(past.keys.is_row_wise() && past.keys.result_key && past.keys.plan.captured.size() == 1))
    in_flight = false;
  // Nothing keeps the buffers for a read whose snapshot is older than the last refresh.
  const auto state = state::find_state(compiled.definition.table);
  const auto seen = is_refresh ? state : state::find_state_on(compiled.definition.table, GetActiveSnapshot());
  const auto all =
      state && seen && seen->frontier == state->frontier ? open_buffers(compiled, state) : std::nullopt;
  Surveyor(*this).run(all ? &*all : nullptr, nullptr);
}

void Survey::doubt(Period rows) {
  if (rows.from == 0 || !past.keys.may_have_rows(rows)) return;
  doubted = {std::min(doubted ? doubted.from : rows.from, rows.from), std::max(doubted.to, rows.to)};
}

void Survey::note_recompute() {
  undisturbed = false;
  if (filters_lost_rows) doubt(filtered);
  if (filtered) (filters_lost_rows ? guessed : derived) = std::exchange(filtered, {});
}

bool Survey::closes_by_state() const {
  return (unseen_closings && !undisturbed) || ((in_flight || !unstored.empty()) && period.from != 0 &&
                                               (shadows || past.keys.condition.tests_state()));
}

}  // namespace pg_trickle::frozen
