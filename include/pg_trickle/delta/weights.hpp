// The weights rule: the delta of a tree, treating everything that it looks up as fixed.
//
//   (1) d(A x B) = dA x B + A x dB - dA x dB, on current tables; every term can use indexes.
//   (2) d(A x B) = A x dB + dA x (B - dB), when (1) would give too many terms.
//   (3) A term with dB of "A LEFT JOIN B" is an inner join. Rows padded with NULLs come out right only if
//       their matches did not change; the reach rule replaces the others.
//   (4) A clock test is a join with its bound. Rows outside the band that the bound crossed cancel out.
#pragma once

#include "pg_trickle/delta/printer.hpp"

namespace pg_trickle::delta {

using Changed = std::set<Input>;

class Weights {
 public:
  // Each row of `rows` counts `sign` times the product of its `weights`.
  struct Term {
    Rel rows;
    ColumnList weights;
    int sign = 1;

    [[nodiscard]] std::string weight() const;
  };
  using Terms = std::vector<Term>;

  Weights(const Plan& plan, const Changed& changed);

  // Empty when nothing that `rel` multiplies changed.
  Terms terms(const Rel& rel);
  // The terms as one, with the given columns.
  Term sum(const Terms& terms, const ColumnList& columns);

 private:
  Terms derive(const Rel& rel, bool few_terms);
  Terms derive_join(const Node& join, bool few_terms);
  Terms derive_union(const Node& node);
  Terms derive_clock_test(const Node& node, bool few_terms);
  Term sum(const Terms& terms, const ColumnList& columns, std::vector<ColumnList> branches);

  const Plan& plan_;
  const Changed& changed_;
  ColumnId next_column_;
};

}  // namespace pg_trickle::delta
