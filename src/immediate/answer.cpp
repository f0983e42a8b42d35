#include "pg_trickle/immediate/answer.hpp"

#include "pg_trickle/analyze/immutability.hpp"
#include "pg_trickle/capture/own_changes.hpp"
#include "pg_trickle/immediate/fold.hpp"
#include "pg_trickle/immediate/kept_folds.hpp"
#include "pg_trickle/immediate/key_filter.hpp"
#include "pg_trickle/immediate/query.hpp"
#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/pg/internals.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/preparation.hpp"
#include "pg_trickle/refresh/running_writes.hpp"
#include "pg_trickle/scheduler/scheduler.hpp"

namespace pg_trickle::immediate {
namespace {

using catalog::Reason;

// A change costs about as much to fold as twenty rows do to scan.
constexpr double kLongShare = 0.05;
// Fewer add little to the fixed cost of a fold.
constexpr int64 kChangesWorthARefresh = 20;
// Fewer are folded sooner than the query for their key is planned.
constexpr int64 kChangesWorthAPlan = 250;
// Fewer are dropped sooner than any query starts.
constexpr int64 kDropsWorthAQuery = 1000;
constexpr int kReadsPerEstimate = 64;

// In the planner's units.
constexpr Cost kCostOfAssessing = 5;
constexpr Cost kCostOfDropping = 0.02;  // one change
constexpr Cost kCostOfStatements = 25;

// A nested loop, or a transaction, may ask for one key after another, or go on running the query. Nobody
// knows for how long. So it takes the way that is cheaper each time until that has cost about as much as the
// way that is cheaper for good.
struct Spending {
  TimestampTz transaction = 0;
  Cost on_keys = 0;
  Cost on_queries = 0;
  Cost of_all_keys = 0;  // what it would have been, at the last one
  Conditions last_key{};
  bool must_go_by_key = false;
};

Spending& spending_on(Oid table) {
  static auto* tables = new std::map<Oid, Spending>;
  Spending& spending = (*tables)[table];
  if (spending.transaction != GetCurrentTransactionStartTimestamp())
    spending = {GetCurrentTransactionStartTimestamp()};
  return spending;
}

struct Reader {
  const EState* statement;     // as for answer_for()
  bool is_downstream = false;  // then it is that table's query that would run in place of the fold
};

std::shared_ptr<const Folded> find_fold(Oid table, const Conditions& asked, Reader reader);

// One try at a fold, on the active snapshot.
class Attempt {
 public:
  // `watch` is from before the table was compiled. It uses up `earlier`, which may be null.
  Attempt(std::shared_ptr<refresh::Compiled> compiled, const pg::Watch& watch, Reader reader,
          std::shared_ptr<Folded> earlier)
      : compiled_(std::move(compiled)), reader_(reader), earlier_(std::move(earlier)) {
    folded_->watch = watch;
  }

  std::shared_ptr<Folded> run(const Conditions& asked) {
    Answer& answer = folded_->answer;
    watch();
    try {
      Backlog backlog(*compiled_, reader_.statement, earlier_ ? earlier_->reached : std::nullopt);
      if (backlog.goes_on()) go_on();
      // A few changes are not worth giving up the other keys that it was right for.
      const bool stays_as_wide =
          backlog.goes_on() && cost_of_folding(*compiled_, backlog.size().rows) < kCostOfStatements;
      KeyFilter keys(compiled_, stays_as_wide ? answer.conditions : asked);
      answer.conditions = keys.conditions();
      answer.only_for = asked.columns();
      fold_backlog(backlog, keys);
      answer.only_for.reset();
      answer.overlay = folded_->overlays.at(table_);
    } catch (const Unfoldable& unfoldable) {
      answer.why.insert(answer.why.begin(), unfoldable.reason);
    }
    return folded_;
  }

 private:
  void watch() {
    folded_->compiled = compiled_;
    folded_->watch.relation(table_);
    folded_->watch.relation(compiled_->definition.properties_view);
    folded_->watch.definitions();
    folded_->watch.publications();
    folded_->watch.add(compiled_->dependencies->watch);
    folded_->watch.add(compiled_->analysis.implicit.watch);
    folded_->only_without_writes = std::ranges::any_of(compiled_->needs, [](const auto& need) {
      return refresh::has_volatile_trigger_condition(need.first);
    });
    if (std::ranges::any_of(compiled_->plan().stages, &delta::Stage::always)) folded_->keep_for_statement();
  }

  void go_on() {
    folded_->overlays = std::move(earlier_->overlays);
    folded_->answer = std::move(earlier_->answer);
    folded_->answer.overlay = nullptr;
    folded_->pending = earlier_->pending;
  }

  void fold_backlog(Backlog& backlog, KeyFilter& keys) {
    const bool is_keyed = !keys.conditions().empty();
    for (const Oid stage : compiled_->storage.tables) {
      folded_->watch.relation(stage);
      if (!folded_->overlays.contains(stage)) folded_->overlays[stage] = std::make_shared<Overlay>();
    }
    if (folded_->pending + backlog.size().rows >= kChangesWorthARefresh)
      scheduler::note_read(compiled_->definition);
    if (!is_keyed && backlog.size().largest_share >= kLongShare)
      weigh(backlog, cost_of_whole_query(*compiled_), cost_of_folding(*compiled_, backlog.size().rows), true);
    const bool is_upstream_whole = fold_upstream(backlog, keys);
    const int64 pending = backlog.size().rows;
    folded_->pending += pending;
    if (is_keyed && !backlog.goes_on()) spend_on_key(keys, pending);
    // A partition may have to be locked to read its changes.
    if (compiled_->dependencies->partitions.empty()) keys.compare(backlog);
    const bool is_weighed = weigh_ties(backlog, keys);
    try {
      if (backlog.size().rows > 0 || folded_->moment) run_statements(backlog, keys, !is_weighed);
    } catch (const Unfoldable&) {
      // The changes that are left after a loss need not fit the stored rows.
      backlog.require_retained();
      throw;
    }
    if (const std::string why = analyze::find_false_immutable(*compiled_->dependencies); !why.empty())
      throw Unfoldable({Reason::FalseImmutable, why});
    backlog.require_retained();
    folded_->answer.changes += backlog.size().rows;
    if (folded_->pending == 0 && !folded_->moment && is_upstream_whole) folded_->answer.conditions = {};
    // No position tells of a user's write to a frozen row.
    if (folded_->pending > 0 && !compiled_->definition.frozen_where.empty()) folded_->keep_for_statement();
    folded_->reached = backlog.reached(std::move(tables_));
    folded_->can_go_on = backlog.can_go_on() && !has_tied_stages_;
  }

  void spend_on_key(const KeyFilter& keys, int64 pending) {
    Spending& spending = spending_on(table_);
    spending.last_key = keys.conditions();
    spending.on_keys += kCostOfAssessing + kCostOfDropping * static_cast<double>(pending);
    spending.of_all_keys = cost_of_folding(*compiled_, pending);
    if (pending >= refresh::kSmallChange)
      spending.of_all_keys = std::min(spending.of_all_keys, cost_of_whole_query(*compiled_));
    spending.of_all_keys += kCostOfStatements;
  }

  // Leaves the read to the query, unless that has become dearer than the fold.
  void weigh(const Backlog& backlog, Cost query, Cost fold, bool is_long) const {
    Spending& spending = spending_on(table_);
    if ((!is_long && query >= fold) ||
        std::exchange(spending.on_queries, spending.on_queries + query) >= 4 * fold) {
      spending.on_queries = 0;
      return;
    }
    throw Unfoldable({Reason::LongBacklog, std::to_string(backlog.size().rows)});
  }

  // Where the key lies in another table than the changes, the query for that key may cost less than sorting
  // them out. False if it lacks an estimate, which the fold then makes for later reads.
  bool weigh_ties(const Backlog& backlog, const KeyFilter& keys) const {
    if (reader_.is_downstream || backlog.size().rows < kDropsWorthAQuery) return true;
    const int64 tied = keys.tied_changes(backlog);
    if (tied < kDropsWorthAQuery) return true;
    auto& [query, reads_left] = compiled_->keyed_costs[keys.conditions().columns()];
    if (reads_left == 0) return false;
    --reads_left;
    weigh(backlog, query, kCostOfDropping * static_cast<double>(tied), false);
    return true;
  }

  // As the owner.
  void estimate_query(const KeyFilter& keys) const {
    const pg::SpiConnection connection;
    const Cost cost = cost_of_query(*compiled_, keys.conditions());
    compiled_->keyed_costs[keys.conditions().columns()] = {cost, kReadsPerEstimate};
  }

  // Whether their overlays are right for all rows.
  bool fold_upstream(Backlog& backlog, const KeyFilter& keys) {
    bool is_whole = true;
    refresh::Overlays now;
    for (const auto& source : compiled_->plan().captured) {
      const Oid table = compiled_->analysis.sources[source.first].relid;
      tables_.push_back(table);
      if (!is_immediate(table)) continue;
      catalog::refuse_cycles(compiled_->definition);
      // With and without ONLY, it is two sources.
      const bool is_once =
          std::ranges::count(compiled_->analysis.sources, table, &capture::SourceId::relid) == 1;
      const auto upstream = find_fold(table, is_once ? keys.conditions_on(source.first) : Conditions(),
                                      {reader_.statement, true});
      folded_->answer.why = upstream->answer.why;
      if (!upstream->answer.overlay || !upstream->reached)
        throw Unfoldable(catalog::gap_in(table, Reason::UpstreamRunsQuery));
      if (upstream->moment) folded_->keep_for_statement();
      folded_->watch.add(upstream->watch);
      folded_->only_without_writes |= upstream->only_without_writes;
      std::ranges::copy(upstream->reached->position.tables(), std::back_inserter(tables_));
      is_whole = is_whole && upstream->answer.conditions.empty();
      backlog.add_upstream(source.first, folded_->overlays[table], now[table] = upstream->answer.overlay);
    }
    for (const auto& [table, overlay] : now) folded_->overlays[table] = overlay;
    return is_whole;
  }

  // As the owner, and in the fold's context. Returns whether any change is left.
  bool restrict_backlog(Backlog& backlog, KeyFilter& keys) {
    if (keys.conditions().empty()) return true;
    // A session that writes and reads in turn gains more by going on from this fold.
    const bool with_ties = !keys.ties_stages() || !(backlog.goes_on() || capture::own_changes.tables != 0);
    has_tied_stages_ = with_ties && keys.ties_stages();
    keys.evaluate(backlog, with_ties);
    if (backlog.size().rows >= kChangesWorthAPlan) {
      const pg::SpiConnection connection;
      weigh(backlog, cost_of_query(*compiled_, keys.conditions()),
            cost_of_folding(*compiled_, backlog.size().rows), backlog.size().largest_share >= kLongShare);
    }
    if (!backlog.goes_on())
      spending_on(table_).on_keys += kCostOfStatements + cost_of_folding(*compiled_, backlog.size().rows);
    return backlog.size().rows > 0 || folded_->moment;
  }

  // A delta can scan partitions that the statement has pruned. A view's reader would neither wait for those
  // nor keep them locked.
  void run_statements(Backlog& backlog, KeyFilter& keys, bool needs_estimate) {
    struct ReleaseLocks : std::exception {};
    const bool is_pruned = !refresh::holds_all_partitions(*compiled_);
    try {
      const bool finished = pg::in_yielding_subtransaction([&] {
        const refresh::InContext current({.stored = refresh::Context::Stored{},
                                          .fold = {{&folded_->overlays, !keys.conditions().empty()}}});
        const pg::LocalSettings settings;
        if (is_pruned) settings.set("lock_timeout", "1");
        {
          const refresh::AsOwner owner(compiled_->definition);
          if (needs_estimate) estimate_query(keys);
          if (restrict_backlog(backlog, keys)) fold(*compiled_, backlog, folded_->overlays);
        }
        if (is_pruned) throw ReleaseLocks();
      });
      if (!finished) throw Unfoldable({Reason::InterruptedOnStandby});
    } catch (const ReleaseLocks&) {
      return;
    } catch (const pg::Error& error) {
      if (is_pruned && error.sqlstate() == ERRCODE_LOCK_NOT_AVAILABLE)
        throw Unfoldable({Reason::PartitionLocked});
      if (!pg::is_query_error(error)) throw;
      // A delta can evaluate rows that never coexisted, so only the query can tell whether the read must
      // fail.
      throw Unfoldable({Reason::DeltaFailed, unpack_sql_state(error.sqlstate())});
    }
  }

  std::shared_ptr<refresh::Compiled> compiled_;
  Reader reader_;
  std::shared_ptr<Folded> earlier_;
  Oid table_ = compiled_->definition.table;
  std::vector<Oid> tables_{table_};  // whose changes bear on it
  std::shared_ptr<Folded> folded_ = std::make_shared<Folded>();
  bool has_tied_stages_ = false;
};

std::shared_ptr<Folded> make_fold(Oid table, const Conditions& asked, Reader reader) {
  const pg::Watch watch;
  const auto compiled = refresh::compile(definition_being_read(table));
  if (auto earlier = take_earlier_fold(compiled, GetActiveSnapshot(), asked)) {
    auto folded = Attempt(compiled, watch, reader, std::move(earlier)).run(asked);
    if (folded->answer.overlay) return folded;
  }
  Spending& spending = spending_on(table);
  const Conditions wider = asked.shared_with(spending.last_key);
  if (!spending.must_go_by_key && 2 * spending.on_keys > spending.of_all_keys &&
      !wider.include(spending.last_key)) {
    auto folded = Attempt(compiled, watch, reader, nullptr).run(wider);
    spending.on_keys = 0;
    // The query too goes by key for as long as that pays.
    folded->answer.only_for.reset();
    if (folded->answer.overlay || folded->answer.why.back().cause != Reason::DeltaFailed) return folded;
    spending.must_go_by_key = true;
  }
  return Attempt(compiled, watch, reader, nullptr).run(asked);
}

// On the active snapshot.
std::shared_ptr<const Folded> find_fold(Oid table, const Conditions& asked, Reader reader) {
  if (auto known = recall_fold(table, GetActiveSnapshot(), asked)) return known;
  const std::shared_ptr<Folded> folded = make_fold(table, asked, reader);
  if (folded->answer.overlay) keep_fold(table, folded);
  return folded;
}

}  // namespace

bool succeeds_in_read(const std::function<void()>& body) {
  if (IsInParallelMode()) return pg::succeeds(body);
  bool finished = false;
  pg::query_error_in([&] { finished = pg::in_yielding_subtransaction(body); });
  return finished;
}

std::optional<Answer> known_answer(Oid table, Snapshot snapshot, const Conditions& asked) {
  // Only a scan of the sources takes the predicate locks that stop write skew.
  if (IsolationIsSerializable()) return Answer{.why = {{Reason::Serializable}}};
  if (IsInParallelMode()) return Answer{.why = {{Reason::InParallel}}};
  const auto known = recall_fold(table, snapshot, asked);
  return known ? std::optional(known->answer) : std::nullopt;
}

Answer answer_for(Oid table, Snapshot snapshot, const Conditions& asked, const EState* reader) {
  if (auto known = known_answer(table, snapshot, asked)) return std::move(*known);
  const pg::Arena arena;
  const pg::AllocateIn scratch(arena.get());
  const pg::UseSnapshot readers(snapshot);
  Answer answer;
  hiding_errors(table, [&] { answer = find_fold(table, asked, {reader})->answer; });
  refresh::enforce_cache_budget();
  return answer;
}

}  // namespace pg_trickle::immediate
