#include "pg_trickle/catalog/gap.hpp"

#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::catalog {
namespace {

const char* wording(Gap::Cause cause) {
  switch (cause) {
    case Gap::NotFilled:
      return "initial fill";
    case Gap::NoState:
      return "no record of an earlier refresh";
    case Gap::QueryReplaced:
      return "the query was replaced";
    case Gap::RepairRequested:
      return "repair was requested";
    case Gap::OwnerChanged:
      return "the stream table has a new owner";
    case Gap::PlanChanged:
      return "the query is now cut into other stages";
    case Gap::Crash:
      return "a crash or failover emptied an unlogged source or stage";
    case Gap::TableTruncated:
      return "the stream table was truncated";
    case Gap::Subscribed:
      return "a subscription writes to the stream table";
    case Gap::StageWritten:
      return "the stage {} was written to";
    case Gap::StageReplaced:
      return "a stage or a write guard was rewritten or replaced";
    case Gap::GuardSwitched:
      return "the write guard of {} was switched off";
    case Gap::StageFailed:
      return "a stage failed";
    case Gap::QueueMismatch:
      return "the queued changes did not fit the table";
    case Gap::Rewritten:
      return "{} was truncated or rewritten";
    case Gap::MemberAdded:
      return "{} became a partition or child of a source";
    case Gap::MemberRemoved:
      return "a partition or child of {} was detached or dropped";
    case Gap::MembersChanged:
      return "a partition or child joined or left {}";
    case Gap::Redefined:
      return "{} was redefined";
    case Gap::NotCaptured:
      return "changes to {} were not being captured";
    case Gap::CaptureBeganLater:
      return "{} may have changed before its capture began";
    case Gap::SourceTruncated:
      return "{} was truncated";
    case Gap::TriggersSwitched:
      return "the capture triggers of {} were switched off";
    case Gap::TriggersQueued:
      return "it was refreshed from a trigger while {} had triggers queued";
    case Gap::ChangeTooLarge:
      return "a change to {} was too large to capture";
    case Gap::BufferFull:
      return "the change buffer of {} reached its ceiling";
    case Gap::FalseImmutable:
      return "{}";
    case Gap::FrozenWhereChanged:
      return "frozen_where or a frozen row was changed";
    case Gap::BufferLost:
      return "the change buffer of {} was lost";
    case Gap::StoreLocked:
      return "{} was written while its change buffer or the list of buffers was locked";
    case Gap::UpstreamUnstored:
      return "it was computed from rows that {} has yet to store";
    case Gap::DiskFull:
      return "the change buffer of {} ran short of disk space";
  }
  return "something in the store could not be read";
}

}  // namespace

std::string Gap::summary() const { return fmt::format(fmt::runtime(wording(cause)), object); }

Gap gap_in(Oid relid, Gap::Cause cause) { return {cause, pg::relation_name(relid)}; }

}  // namespace pg_trickle::catalog
