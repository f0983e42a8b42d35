// The partitions that were created or attached since the frontier: their present rows, as additions, in place
// of whatever was captured of them.
#pragma once

#include "membership.hpp"
#include "pg_trickle/pg/relations.hpp"

namespace pg_trickle::changes {

class ArrivedPartitions : public ChangeSource {
 public:
  ArrivedPartitions(const Request& request, const Membership& membership)
      : request_(request), membership_(membership) {}

  // One for each that may have rows: reading them is never dearer than a recompute.
  [[nodiscard]] capture::Pending pending() const override {
    return {.rows = std::ranges::count_if(membership_.arrived, pg::may_have_rows)};
  }

  bool read(TupleTableSlot* row, Extent extent, const Visitor& visit) const override {
    if (extent == Extent::Truncated) return true;
    for (const Oid partition : extent == Extent::History ? membership_.filled() : membership_.arrived)
      read_partition(partition, row, visit);
    return true;
  }

 private:
  void read_partition(Oid partition, TupleTableSlot* row, const Visitor& visit) const {
    const Origin origin = membership_.origin_of_present(partition);
    const pg::OpenRelation table(partition, AccessShareLock);
    // A partition may order its columns unlike the source.
    std::vector<int> positions;
    for (const int attnum : request_.columns) {
      const char* name =
          PG(get_attname(request_.capture.source.relid, static_cast<AttrNumber>(attnum), true));
      positions.push_back(attnum == delta::kPartitionAttnum ? -1 : PG(get_attnum(partition, name)) - 1);
    }
    TupleTableSlot* stored = PG(table_slot_create(table.get(), nullptr));
    TableScanDesc scan = PG(table_beginscan(table.get(), GetActiveSnapshot(), 0, nullptr));
    while (PG(table_scan_getnextslot(scan, ForwardScanDirection, stored))) {
      PG(slot_getallattrs(stored));
      ExecClearTuple(row);
      for (size_t i = 0; i < positions.size(); ++i) {
        row->tts_values[i] =
            positions[i] < 0 ? ObjectIdGetDatum(partition) : stored->tts_values[positions[i]];
        row->tts_isnull[i] = positions[i] >= 0 && stored->tts_isnull[positions[i]];
      }
      row->tts_values[positions.size()] = Int32GetDatum(1);
      row->tts_isnull[positions.size()] = false;
      visit(ExecStoreVirtualTuple(row), origin);
    }
    PG(ExecDropSingleTupleTableSlot(stored));
    PG(table_endscan(scan));
  }

  const Request& request_;
  const Membership& membership_;
};

}  // namespace pg_trickle::changes
