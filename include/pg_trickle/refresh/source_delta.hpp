// A source's captured records as a netted delta.
#pragma once

#include "pg_trickle/capture/registry.hpp"
#include "pg_trickle/refresh/rows.hpp"

namespace pg_trickle::refresh {

struct SourceDelta {
  std::unique_ptr<RowStore> rows;  // null if the buffer does not hold them all
  bool only_additions = false;
};

// The changes to `columns` that the active snapshot sees and `after` did not, with the columns that
// delta::delta_name() describes.
SourceDelta source_delta(const capture::Capture& capture, const capture::Columns& columns,
                         const capture::Frontier& after);

}  // namespace pg_trickle::refresh
