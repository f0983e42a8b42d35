// Why deltas do not serve. Code tests the cause; the words are for people alone.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::catalog {

struct Reason {
  // These numbers are stored.
  enum Cause : int32 {
    // The gaps, which last until the table is rebuilt.
    NotFilled = 1,
    NoState,
    QueryReplaced,
    RepairRequested,
    OwnerChanged,
    PlanChanged,
    Crash,
    // Of the stream table or a stage.
    TableTruncated,
    Subscribed,
    StageWritten,
    StageReplaced,
    GuardSwitched,
    StageFailed,
    QueueMismatch,
    // Of something that the query uses.
    Rewritten,
    MemberAdded,
    MemberRemoved,
    MembersChanged,
    Redefined,
    // Of a source's capture.
    NotCaptured,
    CaptureBeganLater,
    SourceTruncated,
    TriggersSwitched,
    TriggersQueued,
    ChangeTooLarge,
    BufferFull,
    BufferLost,
    StoreLocked,
    DiskFull,
    UpstreamUnstored,
    FrozenWhereChanged,
    FalseImmutable,

    // The rest concern one refresh or read.
    NoRule = 100,
    RowSecurity,
    Cheaper,
    PartitionGone,
    Incomplete,
    RowMissing,
    DeltaFailed,
    // Only a read.
    Serializable,
    InParallel,
    LongBacklog,
    OverlayFull,
    UpstreamRunsQuery,
    BreaksNotNull,
    BeingRefreshed,
    BeingWritten,
    Queued,
    StageLocked,
    PartitionLocked,
    PartitionsChanged,
    AlteredSinceSnapshot,
    Recycled,
    UnloggedOnStandby,
    InterruptedOnStandby,
  };

  Cause cause;
  std::string object{};  // as it was named when the gap was found
  std::string detail{};  // an error's text, which can quote data

  [[nodiscard]] bool is_gap() const { return cause < NoRule; }
  // For the history. The detail follows a colon.
  [[nodiscard]] std::string words() const { return summary() + (detail.empty() ? "" : ": " + detail); }
  [[nodiscard]] std::string summary() const;
  bool operator==(const Reason&) const = default;
};

// One that is_gap().
using Gap = Reason;

Reason gap_in(Oid relid, Reason::Cause cause);
// For a read of an IMMEDIATE table: its own reason, and then those of the tables upstream.
std::string why_query_runs(std::span<const Reason> why);

}  // namespace pg_trickle::catalog
