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
  const Rel rows = past_.derive({keys_.lineage, [](const auto&) { return delta::Expr{"true"}; }});
  Rel replaced = table_.stored({refresh::is_outside(table_.frozen_in({up_to(survey_.shadows ? from : to)}))});
  if (!survey_.shadows) replaced = table_.lacking(replaced, row_key_, rows);
  const Rel moved = unknown(table_.having(filter(rows, {table_.frozen_in({up_to(to)})}), kept, replaced));
  pg::succeeds([&] { closed_.insert(moved); });
}

// After those of the rows' columns that `to` has.
void Settlement::add_digests(const Rel& rows, pg::RowStore& to) {
  const std::string key = fmt::format("{}", fmt::join(keys_.row_key(), " "));
  pg::Arena scratch;
  table_.run(table_.query(rows, table_.columns), [&](TupleTableSlot* row) {
    const pg::AllocateIn for_this_row(scratch.get());
    to.add(row, {key_digest(row, key)});
    scratch.reset();
  });
}

// Those that the sources hold and the table lacks, unless the user has erased them. Rows without a key are
// counted. If one that was known has gone from the sources, it may be among the others with new values. Then
// none is taken, and the result is false.
bool Settlement::add_rows_closed_by_state() {
  if (!survey_.knows_erasures && !survey_.is_refresh) return true;
  const catalog::Definition& definition = keys_.compiled.definition;
  const Restriction closed{keys_.lineage, [&](const ColumnList& keys) {
                             return delta::sql("{} IS TRUE", keys_.condition.without_bounds().test(keys));
                           }};
  // Where only the unrecorded changes are in question, a row that was closed without them is not new.
  Rows earlier(table_, "earlier");
  bool has_earlier = false;
  if (!survey_.unseen_closings) {
    const refresh::InContext stored({.stored = {{definition.table, survey_.unstored}}});
    const pg::UseSnapshot before(GetActiveSnapshot());
    if (survey_.in_flight) GetActiveSnapshot()->curcid = FirstCommandId;
    has_earlier = pg::succeeds([&] { earlier.insert(past_.derive(closed)); });
  }
  const bool counts = !keys_.result_key && keys_.is_row_wise();
  Rows present(table_, "present", {{"digest", BYTEAOID}});
  const Rel all = past_.derive(closed);
  add_digests(counts ? all : unknown(table_.lacking(all, row_key_, earlier.read())), present);
  const ErasureLog log(definition);
  pg::RowStore known(pg::numbered_columns(PG(CreateTemplateTupleDesc(0)), {{"digest", BYTEAOID}}));
  if (survey_.knows_erasures && !(counts && has_earlier)) log.add_digests_to(known);
  if (counts) {
    const Rel taken = united(table_.columns, {table_.stored({closed.on_stage(keys_.last)}), closed_.read()});
    add_digests(has_earlier ? earlier.read() : taken, known);
  }
  known.publish("known");

  const ColumnList digest = table_.builder().fresh(2);
  const ColumnList copy = table_.builder().fresh(2);
  const auto numbered = [&](int side, const Rel& rows) {
    return make(delta::Window{{digest[side]}, {{copy[side], {"row_number()"}}}}, {rows});
  };
  const Rel now = numbered(0, present.read({digest[0]}));
  const Rel then =
      numbered(1, filter(make(delta::Named{"known", {digest[1]}}), {delta::sql("{} <> ''", digest[1])}));
  delta::Exprs same{delta::sql("{} = {}", digest[0], digest[1])};
  if (counts) same.push_back(delta::sql("{} = {}", copy[0], copy[1]));
  if (!survey_.knows_erasures) {
    log.begin_use();
    table_.run(table_.query(anti_join(now, then, same), {digest[0]}),
               [&](TupleTableSlot* row) { log.add(row->tts_values[0]); });
    return true;
  }
  if (counts && table_.any(anti_join(then, now, same))) return false;
  closed_.insert(anti_join(now, then, same));
  return true;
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
  const bool by_moves =
      survey_.shadows || !survey_.knows_erasures || (keys_.is_row_wise() && keys_.lineage.sources.empty());
  if (by_moves) add_moved_rows();
  if (keys_.condition.holds_by_state() && !add_rows_closed_by_state() && !by_moves) add_moved_rows();
}

}  // namespace pg_trickle::frozen
