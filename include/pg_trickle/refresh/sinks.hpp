// Where a stage's delta goes: into MERGE (merger.hpp), the queue, the loader or an overlay (overlay.hpp).
#pragma once

#include "pg_trickle/catalog/history.hpp"
#include "pg_trickle/refresh/compiled.hpp"
#include "pg_trickle/refresh/netter.hpp"

namespace pg_trickle::refresh {

class DeltaSink {
 public:
  virtual ~DeltaSink() = default;
  // The versions of one identity that did not cancel out.
  virtual void take(std::span<Netter::Version> versions) = 0;
  // A batch of rows that all have weight 1, and need no netting.
  virtual void take_additions(pg::RowStore& rows) {
    rows.drain([&](TupleTableSlot* row) {
      Netter::Version added{row, 1, {}};
      take({&added, 1});
    });
  }
  // Nothing if a row to remove was not there.
  virtual std::optional<catalog::RowCounts> finish() = 0;
};

// Keeps the rows with their weights, for SQL to read, and passes them on to `next` if there is one.
class KeepingSink final : public DeltaSink {
 public:
  KeepingSink(pg::RowStore& rows, std::unique_ptr<DeltaSink> next) : rows_(rows), next_(std::move(next)) {}
  void take(std::span<Netter::Version> versions) override {
    for (const Netter::Version& version : versions) rows_.add(version.row, {weight_datum(version.weight)});
    if (next_) next_->take(versions);
  }
  std::optional<catalog::RowCounts> finish() override {
    return next_ ? next_->finish() : catalog::RowCounts{};
  }

 private:
  pg::RowStore& rows_;
  std::unique_ptr<DeltaSink> next_;
};

// Writes additions in bulk, and indexes them afterwards. Null unless the table has never had a row, nobody
// else can see it, and nothing needs to hear of each row.
std::unique_ptr<DeltaSink> loader_for(Oid table, std::function<void(int64)> after_batch);

std::unique_ptr<DeltaSink> queue_for(Oid table, delta::Layout layout);
// Applies and removes the oldest batch. When that was the last, or did not fit the table, updates `state`.
void apply_next_batch(Compiled& compiled, State& state);
void discard_queue(State& state);

}  // namespace pg_trickle::refresh
