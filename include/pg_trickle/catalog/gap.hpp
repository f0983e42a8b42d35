// A reason why deltas cannot bring a stream table up to date, so that it must be rebuilt.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::catalog {

struct Gap {
  // These numbers are stored.
  enum Cause : int32 {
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
  };

  Cause cause;
  std::string object{};  // as it was named when the gap was found
  std::string detail{};  // an error's text, which can quote data

  // For the history. The detail follows a colon.
  [[nodiscard]] std::string reason() const { return summary() + (detail.empty() ? "" : ": " + detail); }
  [[nodiscard]] std::string summary() const;
  bool operator==(const Gap&) const = default;
};

Gap gap_in(Oid relid, Gap::Cause cause);

}  // namespace pg_trickle::catalog
