// The columns of a delta's rows, counted from 0: those of its table, the weight, the ctid of the stored row
// that a removal stands for where that is known, and then the identity that brings the versions of one row
// together.
#pragma once

namespace pg_trickle::delta {

struct Layout {
  int columns;

  [[nodiscard]] constexpr int weight() const { return columns; }
  [[nodiscard]] constexpr int stored() const { return columns + 1; }
  // The first of one or more.
  [[nodiscard]] constexpr int identity() const { return columns + 2; }
};

}  // namespace pg_trickle::delta
