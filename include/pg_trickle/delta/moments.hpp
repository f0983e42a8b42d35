// Exact sums of the powers and products of floats. They do not depend on the order of the rows, and a removed
// row leaves no trace. Every float aggregate is computed from them, and rounded once.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "pg_trickle/delta/dyadic.hpp"

namespace pg_trickle::delta {

class Moments {
 public:
  enum Order { None, Sums, Squares, Pairs };
  // What PostgreSQL's aggregate of that name needs.
  static Order order_for(std::string_view function);
  // Follows the name of a function whose result is a real.
  static constexpr std::string_view kSinglePrecision = "_float4";

  explicit Moments(std::pmr::memory_resource* memory = std::pmr::new_delete_resource());
  // Throws std::invalid_argument for anything that bytes() did not give.
  explicit Moments(std::string_view bytes);

  // `x` counts only for Pairs.
  void add(Order order, int32_t weight, double y, double x);
  Moments& operator+=(const Moments& other);
  Moments& operator*=(int32_t weight);
  [[nodiscard]] std::string bytes() const;
  // With PostgreSQL's rules for NULL, NaN and the infinities. Throws std::overflow_error.
  [[nodiscard]] std::optional<double> statistic(std::string_view function) const;

 private:
  enum Variable { Y, X };
  // Each variable has its own counts of the special values.
  enum Count { NotANumber, Above, Below, Specials, Rows = 2 * Specials, NegativeZeros, Counts };
  enum Sum { SumY, SumX, SumYY, SumXX, SumXY };

  [[nodiscard]] std::optional<double> special_sum(Variable variable) const;
  [[nodiscard]] std::optional<double> regression(std::string_view function) const;
  // The number of rows times the sum of products of the two variables' deviations.
  [[nodiscard]] Dyadic spread(Variable a, Variable b) const;
  [[nodiscard]] Dyadic rows(int64_t less = 0) const { return {counts_[Rows] - less, 0}; }

  std::array<int64_t, Counts> counts_{};
  std::array<Dyadic, 5> sums_;
};

}  // namespace pg_trickle::delta
