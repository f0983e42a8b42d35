// The rows that a change has made meet the condition: from the changes, or where those cannot tell, from the
// present rows of the sources.
#include "pg_trickle/frozen/erasures.hpp"
#include "pg_trickle/frozen/settlement.hpp"

namespace pg_trickle::frozen {

// A key gets one frozen row at most.
Rel Settlement::unknown(Rel rows) {
  for (Rows* known : {&settled_, &closed_}) rows = table_.lacking(rows, row_key_, known->read());
  const Period frozen = up_to(std::max(survey_.period.from, survey_.filtered.to));
  return table_.lacking(rows, row_key_, table_.stored({table_.frozen_in({frozen})}));
}

// A frozen row that takes the place of a live one was closed. Any other may be an event that came late. The
// two are matched by the columns that a closing keeps: whatever comes from the optional side of a join
// changes with the condition's.
void Settlement::add_moved_rows() {
  std::vector<int> positions = keys_.row_key();
  std::erase_if(positions, [&](int position) {
    return !survey_.shadows && (std::ranges::count(keys_.condition.positions(), position) > 0 ||
                                trace_keys(keys_.plan, {table_.columns[position]}).sources.empty());
  });
  const ColumnList kept = keys_.comparable(positions);
  if (kept.empty()) return;
  const auto [from, to] = survey_.period;
  const Rel rows = past_.derive({keys_.lineage, [](const ColumnList&) { return delta::Expr{"true"}; }});
  Rel replaced = table_.stored({refresh::is_outside(table_.frozen_in({up_to(survey_.shadows ? from : to)}))});
  if (!survey_.shadows) replaced = table_.lacking(replaced, row_key_, rows);
  const Rel moved = unknown(table_.having(filter(rows, {table_.frozen_in({up_to(to)})}), kept, replaced));
  pg::succeeds([&] { closed_.insert(moved); });
}

// Those that the sources hold and the table lacks, unless the user has erased them.
void Settlement::add_rows_closed_by_state() {
  const catalog::Definition& definition = keys_.compiled.definition;
  const Restriction closed{keys_.lineage, [&](const ColumnList& keys) {
                             return delta::sql("{} IS TRUE", keys_.condition.without_bounds().test(keys));
                           }};
  // Where only the unrecorded changes are in question, a row that was closed without them is not new.
  Rows earlier(table_, "earlier");
  if (!survey_.unseen_closings) {
    const refresh::InContext stored({.stored = {{definition.table, survey_.unstored}}});
    const pg::UseSnapshot before(GetActiveSnapshot());
    if (survey_.in_flight) GetActiveSnapshot()->curcid = FirstCommandId;
    pg::succeeds([&] { earlier.insert(past_.derive(closed)); });
  }
  // Without a key, a closed row that was changed looks like one that has just been closed.
  if (!keys_.result_key && earlier.size() > 0 &&
      table_.any(table_.lacking(earlier.read(), row_key_, past_.derive(closed))))
    return;
  Rows missing(table_, "missing");
  missing.insert(unknown(table_.lacking(past_.derive(closed), row_key_, earlier.read())));
  const ErasureLog log(definition);
  const std::vector<int> key = keys_.row_key();
  if (!survey_.knows_erasures) {
    if (!survey_.is_refresh) return;
    log.begin_use();
    return missing.drain([&](TupleTableSlot* row) { log.add(key_digest(row, key)); });
  }
  if (missing.size() == 0) return;
  Rows digested(table_, "digested", {{"digest", BYTEAOID}});
  missing.drain([&](TupleTableSlot* row) { digested.add(row, {key_digest(row, key)}); });
  const auto erased = log.digests();
  erased->publish("erased");
  const ColumnList digests = table_.builder().fresh(2);
  closed_.insert(anti_join(digested.read({digests[0]}), make(delta::Named{"erased", {digests[1]}}),
                           {delta::sql("{} = {}", digests[0], digests[1])}));
}

void Settlement::add_closed_rows() {
  const auto admit = [&](const Rel& candidates) {
    Rel rows = filter(candidates, {table_.frozen_in({up_to(survey_.period.to)})});
    if (keys_.result_key && !row_key_.empty())
      rows = make(delta::Order{.sort = {}, .keys = row_key_}, {rows});
    closed_.insert(keys_.result_key || !keys_.is_row_wise() ? unknown(rows) : rows);
  };
  if (past_.has_closings()) pg::succeeds([&] { past_.for_closings(admit); });
  if (!survey_.closes_by_state()) return;
  if (survey_.shadows || !survey_.knows_erasures || (keys_.is_row_wise() && keys_.lineage.sources.empty()))
    add_moved_rows();
  if (keys_.condition.holds_by_state()) add_rows_closed_by_state();
}

}  // namespace pg_trickle::frozen
