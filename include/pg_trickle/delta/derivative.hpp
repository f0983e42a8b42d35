// The delta of a tree, treating what it looks up as fixed.
//
//   (1) d(A x B) = dA x B + A x dB - dA x dB, on current tables; every term can use indexes.
//   (2) That doubles the terms with each changed input. Past a few, dA and dB are evaluated once, as WITH
//       queries, so that each join adds three terms.
//   (3) A term with dB of "A LEFT JOIN B" is an inner join. Rows padded with NULLs come out right only if
//       their matches did not change; the reach rule replaces the others.
//   (4) A bound test is a join with its bound. Rows outside the band that the bound crossed cancel out.
//   (5) A counted lookup is a join with the distinct keys of its subquery (existence.hpp).
#pragma once

#include "pg_trickle/delta/builder.hpp"

namespace pg_trickle::delta {

// Each row of `rows` counts `sign` times the product of its `weights`.
struct Term {
  Rel rows;
  ColumnList weights;
  int sign = 1;

  [[nodiscard]] Expr weight() const;
};
using Terms = std::vector<Term>;

// Empty when nothing that `rel` multiplies changed.
Terms derivative(Builder& builder, const Rel& rel);
// The terms as one, with the given columns, one weight and a sign of 1.
Term sum(Builder& builder, const Terms& terms, const ColumnList& columns);

}  // namespace pg_trickle::delta
