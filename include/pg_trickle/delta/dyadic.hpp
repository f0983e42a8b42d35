// An integer of any size times a power of two. Every float is one, and so is any sum or product of them.
#pragma once

#include <cstdint>
#include <memory_resource>
#include <span>
#include <vector>

namespace pg_trickle::delta {

class Dyadic {
 public:
  explicit Dyadic(std::pmr::memory_resource* memory = std::pmr::new_delete_resource()) : digits_(memory) {}
  Dyadic(int64_t mantissa, int exponent) : Dyadic() { add_scaled(mantissa, exponent, 1); }

  // The floats must be finite.
  void add(double value, int32_t weight);
  void add_product(double a, double b, int32_t weight);
  Dyadic& operator+=(const Dyadic& other);
  Dyadic operator-(const Dyadic& other) const;
  Dyadic operator*(const Dyadic& other) const;
  [[nodiscard]] int sign() const;

  // Equal numbers give equal words.
  void write(std::vector<int32_t>& words) const;
  // Consumes what write() gave. Throws std::invalid_argument.
  void read(std::span<const int32_t>& words);

  // The float that is nearest to the quotient, or to its square root. Throws std::overflow_error.
  template <class Float>
  static Float nearest(const Dyadic& dividend, const Dyadic& divisor, bool root = false);

 private:
  void add_at(__int128 value, int position);
  void add_scaled(int64_t mantissa, int exponent, int32_t weight);
  // Without the zeros at either end. Sets `low` to the position of the first.
  std::span<const int32_t> significant(int& low) const;
  // The magnitude, about: the result times 2 ^ `exponent`, which is even.
  double approximate(int& exponent) const;

  // In base 2 ^ 32, least significant first. They are signed, so that a negative number needs no more of
  // them.
  std::pmr::vector<int32_t> digits_;
  int low_ = 0;  // the position of the first
};

}  // namespace pg_trickle::delta
