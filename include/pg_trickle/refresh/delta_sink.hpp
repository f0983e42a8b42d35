// A refresh's only way out: where a stage's delta goes.
#pragma once

#include "pg_trickle/catalog/history.hpp"
#include "pg_trickle/refresh/netter.hpp"

namespace pg_trickle::refresh {

class DeltaSink {
 public:
  virtual ~DeltaSink() = default;
  // The versions of one identity that did not cancel out.
  virtual void take(std::span<Netter::Version> versions) = 0;
  // A batch of rows that all have weight 1, and need no netting.
  virtual void take_additions(pg::RowStore& rows) {
    rows.drain([&](TupleTableSlot* row) {
      Netter::Version added{row, 1, {}};
      take({&added, 1});
    });
  }
  // Nothing if a row to remove was not there.
  virtual std::optional<catalog::RowCounts> finish() = 0;
};

}  // namespace pg_trickle::refresh
