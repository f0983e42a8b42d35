// A source's changes as a netted delta.
#pragma once

#include "pg_trickle/changes/change_source.hpp"
#include "pg_trickle/pg/rows.hpp"

namespace pg_trickle::refresh {

struct SourceDelta {
  std::unique_ptr<pg::RowStore> rows;  // null if the changes turned out incomplete
  bool only_additions = false;
};

// For a change source to fill. Column N of the source is called aN.
TupleTableSlot* change_slot(Oid source, const capture::Columns& columns);

// With the columns that delta::delta_name() describes.
SourceDelta source_delta(const changes::ChangeSource& changes, Oid source, const capture::Columns& columns);
// About how many the columns show, without netting. An update is one.
int64 count_changes(const changes::ChangeSource& changes, Oid source, const capture::Columns& columns);

}  // namespace pg_trickle::refresh
