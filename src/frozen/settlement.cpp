#include "pg_trickle/frozen/settlement.hpp"

namespace pg_trickle::frozen {

Settlement::Settlement(Survey& survey, const Known& known) : survey_(survey) {
  // Each slice is a query. Past so many, only a delta that reaches a frozen row makes them worth it.
  constexpr size_t kFewSlices = 64;
  if (survey.undisturbed && !survey.guessed && past_.cuts() > kFewSlices) survey.derived = {};
  // The query can fail on rows that are no longer there. Then the stored ones stay.
  const auto or_stored = [&](Period period, const std::function<void()>& derive) {
    if (!period || pg::succeeds(derive)) return;
    survey.doubt(period);
    settled_.insert(table_.stored({table_.frozen_in({period})}));
  };
  or_stored(survey.guessed, [&] {
    if (!known) return guess();
    const std::map<Oid, Known> overlays{{keys_.compiled.definition.table, known}};
    const refresh::InContext laid_over({.fold = {{&overlays}}});
    settled_.insert(table_.stored({table_.frozen_in({survey.guessed})}));
  });
  or_stored(survey.derived, [&] {
    Rows derived(table_, "derived");
    past_.add_as_frozen(survey.derived, derived);
    derived.drain([&](TupleTableSlot* row) { settled_.add(row, {}); });
  });
  add_closed_rows();
}

Rel Settlement::newly_frozen() { return united(table_.columns, {settled_.read(), closed_.read()}); }

Rel Settlement::live(const Rel& rows) const {
  return filter(rows, {refresh::is_outside(table_.frozen_in(survey_.left_alone()))});
}

Rel Settlement::unshadowed(const Rel& rows) {
  if (!survey_.shadows) return rows;
  const ColumnList key = keys_.comparable(keys_.identity());
  return table_.lacking(table_.lacking(rows, key, newly_frozen()), key, frozen());
}

void Settlement::apply(Rows* held, refresh::DeltaSink& sink) {
  delta::Builder& builder = table_.builder();
  const delta::Stored stored = builder.stored(table_.columns);
  builder.add(newly_frozen(), table_.columns);
  builder.remove(filter(make(stored), {table_.frozen_in({survey_.guessed, survey_.derived})}), stored);
  if (held != nullptr) {
    const delta::ColumnId weight = builder.fresh();
    builder.add(unshadowed(held->read({weight})), table_.columns, delta::reference(weight));
    // A user may have given a frozen row the key of a live one.
    const Rel shadowing =
        survey_.rebuilds ? united(table_.columns, {newly_frozen(), frozen()}) : newly_frozen();
    builder.remove(table_.having(live(make(stored)), keys_.comparable(keys_.identity()), shadowing), stored);
  }
  table_.apply(sink);
}

std::string Settlement::rows_sql() {
  const std::string query = analyze::select_from_view(keys_.compiled.definition.query_view);
  const Rel rest = unshadowed(live(make(delta::Generate{{query}, table_.columns})));
  return table_.query(united(table_.columns, {frozen(), newly_frozen(), rest}), table_.columns);
}

}  // namespace pg_trickle::frozen
