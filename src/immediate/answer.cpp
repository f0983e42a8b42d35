#include "pg_trickle/immediate/answer.hpp"

#include "pg_trickle/analyze/immutability.hpp"
#include "pg_trickle/immediate/fold.hpp"
#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/pg/internals.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/refresh/preparation.hpp"
#include "pg_trickle/scheduler/scheduler.hpp"

namespace pg_trickle::immediate {
namespace {

using catalog::Reason;

// A change costs about as much to fold as twenty rows do to scan.
constexpr double kLongShare = 0.05;
// Fewer add little to the fixed cost of a fold.
constexpr int64 kChangesWorthARefresh = 20;

// Two snapshots that agree in this see the same rows.
struct Visibility {
  explicit Visibility(Snapshot snapshot)
      : first_unstarted(snapshot->xmax),
        running(snapshot->xip, snapshot->xip + snapshot->xcnt),
        own(GetTopTransactionIdIfAny()) {
    if (snapshot->takenDuringRecovery) running.assign(snapshot->subxip, snapshot->subxip + snapshot->subxcnt);
    if (own == InvalidTransactionId) return;
    command = snapshot->curcid;
    subtransaction = GetCurrentSubTransactionId();
  }
  bool operator==(const Visibility&) const = default;

  TransactionId first_unstarted;
  std::vector<TransactionId> running;
  TransactionId own;
  CommandId command = 0;
  SubTransactionId subtransaction = 0;  // a rollback leaves the command as it was
};

using Moment = std::pair<TimestampTz, TimestampTz>;
Moment present() { return {GetCurrentTransactionStartTimestamp(), GetCurrentStatementStartTimestamp()}; }

// A delta can scan partitions that the statement has pruned. A view's reader would neither wait for those nor
// keep them locked.
std::shared_ptr<const Overlay> fold_apart(refresh::Compiled& compiled, Backlog& backlog) {
  struct ReleaseLocks : std::exception {};
  const bool is_pruned = !refresh::holds_all_partitions(compiled);
  std::shared_ptr<const Overlay> overlay;
  try {
    const bool finished = pg::in_yielding_subtransaction([&] {
      const refresh::InContext current({.stored = refresh::Context::Stored{}});
      const pg::LocalSettings settings;
      if (is_pruned) settings.set("lock_timeout", "1");
      overlay = fold(compiled, backlog);
      if (is_pruned) throw ReleaseLocks();
    });
    if (!finished) throw Unfoldable({Reason::InterruptedOnStandby});
  } catch (const ReleaseLocks&) {
    return overlay;
  } catch (const pg::Error& error) {
    if (!is_pruned || error.sqlstate() != ERRCODE_LOCK_NOT_AVAILABLE) throw;
    throw Unfoldable({Reason::PartitionLocked});
  }
  return overlay;
}

struct Folded {
  Answer answer;
  bool reads_clock = false;
  Moment moment = present();
  pg::Watch watch;
};

// The folds for one Visibility. They spare later reads all work while nothing commits.
class Folds {
 public:
  explicit Folds(Visibility visibility) : visibility_(std::move(visibility)) {}

  // The latest are kept.
  static std::shared_ptr<Folds> on(Snapshot snapshot) {
    static auto& latest = *new std::shared_ptr<Folds>;
    Visibility visibility(snapshot);
    // A fold's own sub-transaction writes nothing.
    if (latest && refresh::InContext::find(&refresh::Context::fold) != nullptr)
      visibility.subtransaction = latest->visibility_.subtransaction;
    if (!latest || latest->visibility_ != visibility) latest = std::make_shared<Folds>(std::move(visibility));
    return latest;
  }

  [[nodiscard]] const Folded* recall(Oid table) const {
    const auto found = folds_.find(table);
    if (found == folds_.end()) return nullptr;
    const Folded& folded = found->second;
    return folded.watch.is_current() && (!folded.reads_clock || folded.moment == present()) ? &folded
                                                                                            : nullptr;
  }

  // On the active snapshot.
  Folded get(Oid table, const EState* reader) {
    if (const Folded* known = recall(table)) return *known;
    Folded folded;
    folded.watch.relation(table);
    const auto compiled = refresh::compile(definition_being_read(table));
    folded.watch.add(compiled->dependencies->watch);
    try {
      Backlog backlog(*compiled, reader);
      if (backlog.size.rows >= kChangesWorthARefresh) scheduler::note_read(compiled->definition);
      if (backlog.size.largest_share >= kLongShare)
        throw Unfoldable({Reason::LongBacklog, std::to_string(backlog.size.rows)});
      folded.reads_clock = std::ranges::any_of(compiled->plan().stages, &delta::Stage::always);
      fold_upstream(*compiled, reader, backlog, folded);
      fold_backlog(*compiled, backlog, folded);
      folds_.insert_or_assign(table, folded);
    } catch (const Unfoldable& unfoldable) {
      folded.answer.why.insert(folded.answer.why.begin(), unfoldable.reason);
    }
    return folded;
  }

 private:
  void fold_upstream(const refresh::Compiled& compiled, const EState* reader, Backlog& backlog,
                     Folded& folded) {
    for (const auto& source : compiled.plan().captured) {
      const Oid table = compiled.analysis.sources[source.first].relid;
      if (!is_immediate(table)) continue;
      catalog::refuse_cycles(compiled.definition);
      const Folded upstream = get(table, reader);
      folded.answer.why = upstream.answer.why;
      if (!upstream.answer.overlay) throw Unfoldable(catalog::gap_in(table, Reason::UpstreamRunsQuery));
      folded.reads_clock = folded.reads_clock || upstream.reads_clock;
      folded.watch.add(upstream.watch);
      backlog.add_upstream(source.first, upstream.answer.overlay);
    }
  }

  static void fold_backlog(refresh::Compiled& compiled, Backlog& backlog, Folded& folded) {
    auto overlay = std::make_shared<const Overlay>();
    try {
      if (backlog.size.rows > 0 || folded.reads_clock) overlay = fold_apart(compiled, backlog);
    } catch (const pg::Error& error) {
      if (!pg::is_query_error(error)) throw;
      // A delta can evaluate rows that never coexisted, so only the query can tell whether the read must
      // fail.
      throw Unfoldable({Reason::DeltaFailed, unpack_sql_state(error.sqlstate())});
    }
    if (const std::string why = analyze::find_false_immutable(*compiled.dependencies); !why.empty())
      throw Unfoldable({Reason::FalseImmutable, why});
    backlog.require_retained();
    folded.answer = {std::move(overlay), backlog.size.rows};
  }

  Visibility visibility_;
  std::map<Oid, Folded> folds_;
};

}  // namespace

Answer answer_for(Oid table, Snapshot snapshot, const EState* reader) {
  // Only a scan of the sources takes the predicate locks that stop write skew.
  if (IsolationIsSerializable()) return {.why = {{Reason::Serializable}}};
  if (IsInParallelMode()) return {.why = {{Reason::InParallel}}};
  const std::shared_ptr<Folds> folds = Folds::on(snapshot);
  if (const Folded* known = folds->recall(table)) return known->answer;
  const pg::Arena arena;
  const pg::AllocateIn scratch(arena.get());
  const pg::UseSnapshot readers(snapshot);
  Answer answer;
  hiding_errors(table, [&] { answer = folds->get(table, reader).answer; });
  refresh::enforce_cache_budget();
  return answer;
}

}  // namespace pg_trickle::immediate
