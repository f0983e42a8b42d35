#include "pg_trickle/catalog/reason.hpp"

#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::catalog {
namespace {

struct Wording {
  Reason::Cause cause;
  const char* words;  // {} stands for the object
};

constexpr auto kWordings = std::to_array<Wording>({
    {Reason::NotFilled, "initial fill"},
    {Reason::NoState, "no record of an earlier refresh"},
    {Reason::QueryReplaced, "the query was replaced"},
    {Reason::RepairRequested, "repair was requested"},
    {Reason::OwnerChanged, "the stream table has a new owner"},
    {Reason::PlanChanged, "the query is now cut into other stages"},
    {Reason::Crash, "a crash or failover emptied an unlogged source or stage"},
    {Reason::TableTruncated, "the stream table was truncated"},
    {Reason::Subscribed, "a subscription writes to the stream table"},
    {Reason::StageWritten, "the stage {} was written to"},
    {Reason::StageReplaced, "a stage or a write guard was rewritten or replaced"},
    {Reason::GuardSwitched, "the write guard of {} was switched off"},
    {Reason::StageFailed, "a stage failed"},
    {Reason::QueueMismatch, "the queued changes did not fit the table"},
    {Reason::Rewritten, "{} was truncated or rewritten"},
    {Reason::MemberAdded, "{} became a partition or child of a source"},
    {Reason::MemberRemoved, "a partition or child of {} was detached or dropped"},
    {Reason::MembersChanged, "a partition or child joined or left {}"},
    {Reason::Redefined, "{} was redefined"},
    {Reason::NotCaptured, "changes to {} were not being captured"},
    {Reason::CaptureBeganLater, "{} may have changed before its capture began"},
    {Reason::SourceTruncated, "{} was truncated"},
    {Reason::TriggersSwitched, "the capture triggers of {} were switched off"},
    {Reason::TriggersQueued, "it was refreshed from a trigger while {} had triggers queued"},
    {Reason::ChangeTooLarge, "a change to {} was too large to capture"},
    {Reason::BufferFull, "the change buffer of {} reached its ceiling"},
    {Reason::FalseImmutable, "{}"},
    {Reason::FrozenWhereChanged, "frozen_where or a frozen row was changed"},
    {Reason::BufferLost, "the change buffer of {} was lost"},
    {Reason::StoreLocked, "{} was written while its change buffer or the list of buffers was locked"},
    {Reason::UpstreamUnstored, "it was computed from rows that {} has yet to store"},
    {Reason::DiskFull, "the change buffer of {} ran short of disk space"},
    {Reason::NoRule, "{}"},
    {Reason::RowSecurity, "{}"},
    {Reason::Cheaper, "recomputing is cheaper"},
    {Reason::PartitionGone, "a partition of {} was dropped, detached or truncated"},
    {Reason::Incomplete, "the captured changes were incomplete"},
    {Reason::RowMissing, "a row to remove was missing"},
    {Reason::DeltaFailed, "the delta failed"},
    {Reason::Serializable, "the transaction is SERIALIZABLE"},
    {Reason::InParallel, "the read is part of a parallel query"},
    {Reason::LongBacklog, "{} changes are pending"},
    {Reason::OverlayFull, "the pending changes alter too many rows"},
    {Reason::UpstreamRunsQuery, "{} runs its query"},
    {Reason::BreaksNotNull, "the current rows of {} break a NOT NULL constraint"},
    {Reason::BeingRefreshed, "it is being refreshed"},
    {Reason::BeingWritten, "a running statement writes {}"},
    {Reason::Queued, "a progressive refresh is unfinished"},
    {Reason::StageLocked, "a stage is locked or needs repair"},
    {Reason::PartitionLocked, "a partition that the deltas read is locked"},
    {Reason::PartitionsChanged, "the partitions of a source have changed"},
    {Reason::AlteredSinceSnapshot, "it, or something that it uses, was altered after the snapshot"},
    {Reason::Recycled, "change buffers were recycled after the snapshot"},
    {Reason::UnloggedOnStandby, "a standby cannot read its unlogged stages"},
    {Reason::InterruptedOnStandby, "the standby interrupted the fold"},
});

}  // namespace

std::string Reason::summary() const {
  const auto* known = std::ranges::find(kWordings, cause, &Wording::cause);
  if (known == kWordings.end()) return "something in the store could not be read";
  return fmt::format(fmt::runtime(known->words), object);
}

Reason gap_in(Oid relid, Reason::Cause cause) { return {cause, pg::relation_name(relid)}; }

std::string why_query_runs(std::span<const Reason> why) {
  std::vector<std::string> parts;
  for (const Reason& reason : why) {
    parts.push_back(reason.is_gap()                       ? "it awaits a rebuild: " + reason.summary()
                    : reason.cause == Reason::NoRule      ? "it is recomputed because of " + reason.object
                    : reason.cause == Reason::DeltaFailed ? "a delta failed with SQLSTATE " + reason.object
                                                          : reason.summary());
  }
  return fmt::to_string(fmt::join(parts, ", as "));
}

}  // namespace pg_trickle::catalog
