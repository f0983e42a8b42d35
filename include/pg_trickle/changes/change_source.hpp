// A refresh's only way in: where the changes to a source since a frontier come from.
#pragma once

#include "pg_trickle/analyze/partitions.hpp"
#include "pg_trickle/capture/buffer.hpp"

namespace pg_trickle::changes {

// What one stream table wants to know of one source.
struct Request {
  // Nothing has a default: without the partitions, one that was dropped would go unnoticed.
  Request(capture::Capture captured, capture::Columns wanted, capture::Frontier frontier, Oid stream_table,
          std::shared_ptr<const analyze::Partitions> scanned)
      : capture(std::move(captured)),
        columns(std::move(wanted)),
        since(std::move(frontier)),
        reader(stream_table),
        partitions(std::move(scanned)) {}

  capture::Capture capture;
  capture::Columns columns;
  capture::Frontier since;
  Oid reader;
  // What the reader's scans take in; null unless the source is partitioned.
  std::shared_ptr<const analyze::Partitions> partitions;
  // If set, these are taken in place of what the buffers have.
  std::optional<std::vector<capture::Entry>> entries{};
};

// A partition whose rows as of the frontier are gone, so that no change source can give them. Whatever was
// derived from them must be derived again.
struct Withdrawal {
  analyze::Leaf leaf;
  // As it is now, if it is still a partition. Its present rows are not given either.
  std::optional<analyze::Leaf> successor;
  TimestampTz time = DT_NOEND;  // if an event tells it
};

// When and how a row came or went.
struct Origin {
  // The Old row of an update comes just before its New one. A Present row was read from a partition.
  enum Kind { Inserted, Deleted, Old, New, Present } kind;
  TimestampTz time = 0;
  TimestampTz left = 0;    // when its partition next lost all rows, if it has; DT_NOEND if no event tells
  TimestampTz filled = 0;  // when its partition was attached, if that had rows then and has stayed since
  bool in_delta = true;
  int64 transaction = 0;
  bool cancels_out = false;  // an update of other columns than those asked for

  [[nodiscard]] bool is_removal() const { return kind == Deleted || kind == Old; }
};

// Which rows a change source gives.
enum class Extent {
  Delta,      // those that lead from the frontier to the snapshot
  Recorded,   // with them, all else that was recorded of each table while it belonged to the source
  History,    // what was recorded since any TRUNCATE, and the rows of the partitions that came filled
  Truncated,  // what was recorded before that
};

// The times of what is pending. Each is 0 if there is no such change.
struct Times {
  TimestampTz newest = 0;  // by another transaction
  TimestampTz first_filled = 0;
  TimestampTz last_truncated = 0;  // a gap, though the changes after it are all there
  bool has_other_gap = false;
  // When each partition came and went whose rows were never read: it was attached with them.
  std::vector<std::pair<TimestampTz, TimestampTz>> unread{};
};

// Each change that the active snapshot sees and the frontier did not comes from exactly one of these.
class ChangeSource {
 public:
  // Gets a row of the wanted columns, in order, followed by its sign.
  using Visitor = std::function<void(TupleTableSlot*, const Origin&)>;

  virtual ~ChangeSource() = default;
  [[nodiscard]] virtual capture::Pending pending() const = 0;
  // `row` is a virtual slot to fill. False if the changes turned out incomplete.
  virtual bool read(TupleTableSlot* row, Extent extent, const Visitor& visit) const = 0;
};

// The changes of all of them.
class Changes : public ChangeSource {
 public:
  // Unless the caller deals with these, the changes are incomplete.
  [[nodiscard]] virtual const std::vector<Withdrawal>& withdrawals() const = 0;
  // Whether the frontier should move on even if no row is pending, as after a new, empty partition.
  [[nodiscard]] virtual bool has_events() const = 0;
  virtual void add(std::unique_ptr<ChangeSource> more) = 0;
  [[nodiscard]] virtual Times times() const = 0;
  // From now on, the delta has those of the Recorded rows that `keeps` accepts as they are decoded.
  using Filter = std::function<bool(TupleTableSlot*, const Origin&)>;
  virtual void keep_only(Filter keeps) = 0;
};

std::unique_ptr<Changes> open_changes(const Request& request);

// Call with each new frontier.
void remember_partitions(Oid reader, Oid source, const analyze::Partitions& partitions);
// Whether the latest list is the one that `snapshot` sees.
bool remembered_on(Oid reader, Oid source, Snapshot snapshot);
bool are_remembered(Oid reader, Oid source, const analyze::Partitions& partitions);

}  // namespace pg_trickle::changes
