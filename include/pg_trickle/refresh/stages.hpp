// Runs one stream table's stages, in order, on the active snapshot: for a refresh or for a read.
#pragma once

#include "pg_trickle/changes/change_source.hpp"
#include "pg_trickle/refresh/refresh.hpp"
#include "pg_trickle/refresh/restriction.hpp"

namespace pg_trickle::frozen {
class Freezing;
}

namespace pg_trickle::refresh {

struct Work {
  enum Method {
    Deltas,
    RecomputeChanged,  // the stages that the changed sources feed
    Rebuild,           // every stage
  } method = Deltas;
  std::map<int, std::unique_ptr<changes::Changes>> changed_sources{};  // as numbered in the plan

  std::vector<Restriction> withdrawn{};  // the rows that may have come from partitions that have gone
  // By stage, the rows that a read has not asked for. Their changes may have been dropped, so their delta is
  // too.
  std::map<size_t, std::function<bool(TupleTableSlot*)>> unwanted{};
  frozen::Freezing* freezing = nullptr;
  bool queue = false;  // the last stage's changes, where that is possible
};

struct Done {
  catalog::RowCounts rows;  // of the stream table
  bool ran = false;         // false if only an unmoved clock was looked at
  bool queued = false;
  std::set<int> cancelled{};  // the sources whose changes left the columns that the query reads alone
  std::optional<catalog::Reason> recomputed{};  // why a stage was, if one was
  std::optional<catalog::Gap> gap{};            // why the stages cannot be trusted afterwards
  std::string fault{};                          // as in State
};

// Chooses the sink of each stage.
class Destination {
 public:
  virtual ~Destination() = default;
  // If not, there is no recompute to fall back on: a delta's error passes, and any other trouble is
  // Unfoldable.
  [[nodiscard]] virtual bool writes() const = 0;
  // Afterwards, statements must see the stage with its delta.
  virtual void around_stage(size_t stage, const std::function<void()>& run) = 0;
  virtual std::unique_ptr<DeltaSink> sink_for(size_t stage) = 0;
  // Fills the stage from `sql` in bulk, if it can.
  virtual std::optional<catalog::RowCounts> load(size_t /*stage*/,
                                                 const std::function<std::string()>& /*sql*/) {
    return std::nullopt;
  }
  virtual void note_written(size_t /*stage*/, const catalog::RowCounts& /*counts*/) {}
  // The run is about to end with the query's own error. The transaction is still usable.
  virtual void note_failure(const pg::Error& /*error*/) {}
};

// Needs the owner's role.
Done run_stages(Compiled& compiled, const Work& work, Destination& destination);
// Into the stages' own tables, and the queue.
Done write_stages(Compiled& compiled, const Work& work, const Request& request);

struct Difference {
  int64 missing = 0;
  int64 extra = 0;
};
// Compares the rows that are not frozen with the query, as the owner and on the active snapshot.
Difference compare_with_query(Compiled& compiled);

}  // namespace pg_trickle::refresh
