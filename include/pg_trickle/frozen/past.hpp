// Derives rows of the result from the sources as they were when those rows froze: as they are now, with the
// later changes undone. It runs the whole query for them, and so needs no stage.
//
// A source row that tells its key is undone if that key was frozen at its time. A change to any other source
// can go to any row, so the rows are derived in slices: one for those that froze between two such changes.
#pragma once

#include "pg_trickle/frozen/table.hpp"

namespace pg_trickle::frozen {

// Changes are rows of change_slot().
class Past {
 public:
  explicit Past(Compiled& compiled) : keys(compiled) {}

  Keys keys;
  Table table{keys};

  [[nodiscard]] bool can_undo(int source) const;
  // Call it outside any sub-transaction that notes the source's changes.
  void make_room(int source, TupleDesc changes);
  void note_late(int source, TupleTableSlot* row, const changes::Origin& origin);
  // A row that made itself meet the condition, and the time at which one ceased to.
  void note_closing(int source, TupleTableSlot* row, const changes::Origin& origin);
  void note_reopening(TimestampTz time) { cuts_.insert(time); }
  // The transaction has deleted the source row of a frozen one.
  void note_archiving(int64 transaction) { archivers_.insert(transaction); }
  [[nodiscard]] bool has_closings() const { return !closing_times_.empty(); }
  [[nodiscard]] size_t cuts() const { return cuts_.size(); }

  // The rows of the last stage or another, without the changes from `undone` on.
  Rel derive(const Restriction& rows, TimestampTz undone = DT_NOEND, std::optional<size_t> stage = {});
  // Adds the period's rows of that stage, as they were when they froze.
  void add_as_frozen(Period period, Rows& to, std::optional<size_t> stage = {});
  // Gives the rows that follow from the closings, each as of its time, a statement at a time.
  void for_closings(const std::function<void(const Rel&)>& visit);
  // The source's rows that go to the period's.
  Rel behind(Period period, int source);

 private:
  using Stores = std::map<int, pg::RowStore>;
  [[nodiscard]] TimestampTz time_of(const changes::Origin& origin) const;
  Rel read(Stores& stores, const char* name, const delta::Scan& scan, const std::string& test,
           const ColumnList& names);
  Rel undo(const Rel& scan, const delta::Exprs& bounds, TimestampTz undone);
  std::set<TimestampTz> ends_of_slices(Period period);

  MemoryContext context_ = CurrentMemoryContext;  // outlasts the SPI connection of a run
  Stores late_;
  Stores closings_;
  std::set<TimestampTz> cuts_;
  std::set<TimestampTz> closing_times_;
  std::map<int64, std::set<TimestampTz>> closers_;  // the same by transaction
  std::set<int64> archivers_;
};

}  // namespace pg_trickle::frozen
