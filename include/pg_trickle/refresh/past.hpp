// Derives rows of the result from the sources as they were when those rows froze: as they are now, with the
// later changes undone. It runs the whole query for them, and so needs no stage.
//
// A source row that tells its key is undone if that key was frozen at its time. A change to any other source
// can go to any row, so the rows are derived in slices: one for those that froze between two such changes.
#pragma once

#include "pg_trickle/changes/change_source.hpp"
#include "pg_trickle/delta/builder.hpp"
#include "pg_trickle/pg/rows.hpp"
#include "pg_trickle/refresh/compiled.hpp"
#include "pg_trickle/refresh/frozen_keys.hpp"

namespace pg_trickle::refresh {

// The positions of the columns that tell the query's rows apart, if any do. As the owner.
std::optional<std::vector<int>> result_key(const Compiled& compiled);

// It runs as the owner, and needs an SPI connection. Sources are numbered as in the compiled plan, and rows
// are those of change_slot().
class Past {
 public:
  Past(Compiled& compiled, const analyze::FrozenWhere& condition);

  // Of the plan that looks into the query, as that of mode FULL does not.
  [[nodiscard]] const delta::Plan& plan() const { return analysis_.plan; }
  [[nodiscard]] const analyze::Analysis& analysis() const { return analysis_; }
  FrozenKeys& keys() { return keys_; }
  [[nodiscard]] int number_of(int source) const;
  // Whether each row of the result comes from one row of each source, and not from a group.
  [[nodiscard]] bool is_row_wise() const;
  [[nodiscard]] bool has_key() const { return key_.has_value(); }
  // The positions of the result's key, or failing that, of the condition's columns.
  [[nodiscard]] std::vector<int> identity() const;
  // Nothing if the source's rows do not tell their keys.
  [[nodiscard]] std::optional<FrozenTest> test_for(int source, const analyze::FrozenWhere& condition) const;
  [[nodiscard]] bool can_undo(int source) const;
  // Whether that test could fail on a row that the query leaves out.
  [[nodiscard]] bool test_can_fail(int source) const;

  // Whether that IMMEDIATE table has yet to store the removal of a row that goes to one of the period's.
  bool has_unstored_removals(int source, Period period);

  // Call it outside any sub-transaction that notes the source's changes.
  void make_room(int source);
  void release_rows() {
    late_.clear();
    closings_.clear();
  }
  void note_late(int source, TupleTableSlot* row, const changes::Origin& origin);
  // A row that made itself meet the condition, and the time at which one ceased to.
  void note_closing(int source, TupleTableSlot* row, const changes::Origin& origin);
  void note_reopening(TimestampTz time) { cuts_.insert(time); }
  // The transaction has deleted the source row of a frozen one.
  void note_archiving(int64 transaction) { archivers_.insert(transaction); }
  [[nodiscard]] bool has_closings() const { return !closing_times_.empty(); }
  [[nodiscard]] size_t cuts() const { return cuts_.size(); }

  // A failure leaves the transaction usable, and comes before any row.
  void run(const std::string& sql, const std::function<void(TupleTableSlot*)>& visit) const;
  // For rows of the result.
  [[nodiscard]] std::unique_ptr<pg::RowStore> new_rows() const;
  void add(const std::function<delta::Rel(delta::Builder&)>& rows, pg::RowStore& to);
  // The stage's rows from those source rows that meet the bounds, without the changes from `undone` on.
  delta::Rel derive(delta::Builder& builder, size_t stage, const delta::Exprs& bounds, TimestampTz undone);
  // The period's rows of a stage, as they were when they froze.
  std::unique_ptr<pg::RowStore> as_frozen(size_t stage, Period period);
  // Adds the rows that the closings give, each as of its time, and after `admit` has filtered it.
  void add_closings(const std::function<delta::Rel(delta::Builder&, delta::Rel)>& admit, pg::RowStore& to);

 private:
  using Stores = std::map<int, std::unique_ptr<pg::RowStore>>;
  struct Changed;
  [[nodiscard]] TimestampTz time_of(const changes::Origin& origin) const;
  Changed read(delta::Builder& builder, Stores& stores, const char* name, const delta::Scan& scan) const;
  delta::Rel undo(delta::Builder& builder, const delta::Rel& scan, const delta::Exprs& bounds,
                  TimestampTz undone);
  [[nodiscard]] delta::Rel going_to(Period period, int source, delta::Rel rows) const;
  std::set<TimestampTz> ends_of_slices(Period period);

  Compiled& compiled_;
  analyze::Analysis opened_;  // for mode FULL
  const analyze::Analysis& analysis_;
  FrozenKeys keys_;
  std::optional<std::vector<int>> key_;
  Stores late_;
  Stores closings_;
  std::set<TimestampTz> cuts_;
  std::set<TimestampTz> closing_times_;
  std::map<int64, std::set<TimestampTz>> closers_;  // the same by transaction
  std::set<int64> archivers_;
};

}  // namespace pg_trickle::refresh
