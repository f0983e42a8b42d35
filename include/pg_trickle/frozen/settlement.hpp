// The rows that freeze apart from the delta, and what they make of the stream table.
#pragma once

#include "pg_trickle/frozen/survey.hpp"

namespace pg_trickle::frozen {

class Settlement {
 public:
  // An overlay that is right for the rows that would be guessed, or null.
  using Known = std::shared_ptr<const refresh::Overlay>;
  Settlement(Survey& survey, const Known& known);
  // Where rows are shadowed, the delta of the other rows must be `held` for this.
  void apply(Rows* held, refresh::DeltaSink& sink);
  // For a read: the table's rows afterwards, with the query's for the live ones.
  std::string rows_sql();

 private:
  Rel frozen() { return table_.stored({table_.frozen_in({up_to(survey_.period.from)})}); }
  Rel newly_frozen();
  [[nodiscard]] Rel live(const Rel& rows) const;
  Rel unshadowed(const Rel& rows);
  // guess.cpp
  void guess();
  // closings.cpp
  void add_closed_rows();
  Rel unknown(Rel rows);
  void add_moved_rows();
  bool add_rows_closed_by_state();
  void add_digests(const Rel& rows, pg::RowStore& to);

  Survey& survey_;
  Past& past_ = survey_.past;
  Keys& keys_ = past_.keys;
  Table& table_ = past_.table;
  const ColumnList row_key_ = keys_.comparable(keys_.row_key());
  Rows settled_{table_, "settled"};  // in place of the stored rows that are derived or guessed
  Rows closed_{table_, "closed"};
};

}  // namespace pg_trickle::frozen
