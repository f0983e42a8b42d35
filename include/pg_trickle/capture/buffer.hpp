// A source's buffer as a whole: reading it from a frontier, and recycling its segments.
#pragma once

#include "pg_trickle/capture/entry.hpp"
#include "pg_trickle/capture/record.hpp"
#include "pg_trickle/capture/registry.hpp"
#include "pg_trickle/catalog/reason.hpp"

namespace pg_trickle::capture {

struct Pending {
  int64 rows = 0;
  TimestampTz oldest = 0;
  std::optional<catalog::Gap> gap{};
};

// Visits the source's entries that `snapshot` sees and `after` does not, in no order, and each with its whole
// record. False if some have been lost or cannot be read.
bool read_entries(const Capture& capture, const Frontier& after, Snapshot snapshot,
                  const std::function<void(const Entry&)>& visit);
// Whether the server can take it for a value of the column without reading past its end.
bool fits_column(const RecordValue& value, const FormData_pg_attribute& column);
bool buffer_intact(const Capture& capture);
// Whether a look at it would have to wait.
bool is_buffer_locked(const Capture& capture);
int64 active_bytes(const Capture& capture);
int64 buffer_bytes(const Capture& capture);
// Whether a reader at `frontier` still needs the segment.
bool needs(const Frontier& frontier, const Segment& segment);

// Whether the segments lie in the source's tablespaces, and are logged if and only if they should be.
bool is_well_placed(const Capture& capture);
// Retires the active segments, and may `replace` them with empty ones. The caller saves the capture.
void rotate(Capture& capture, bool replace = true);
// Truncates the retired segments that none of `readers` needs, under the Capture and Retention locks.
void trim(Capture& capture, const std::vector<Frontier>& readers);

}  // namespace pg_trickle::capture
