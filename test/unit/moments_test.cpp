#include "pg_trickle/delta/moments.hpp"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <random>

namespace pg_trickle::delta {
namespace {

Dyadic exactly(double value) {
  Dyadic result;
  result.add(value, 1);
  return result;
}

// The hardware rounds each single operation correctly, at any exponent.
TEST(Dyadic, RoundsAsTheHardwareDoes) {
  std::mt19937_64 random(7);
  const Dyadic one(1, 0);
  for (int i = 0; i < 20000; ++i) {
    const auto a = std::bit_cast<double>(random());
    const double b = i % 2 == 0 ? std::bit_cast<double>(random()) : std::ldexp(a, -(i % 60));
    if (!std::isfinite(a + b) || !std::isfinite(a / b)) continue;
    ASSERT_EQ(Dyadic::nearest<double>(exactly(a) - exactly(-b), one), a + b);
    ASSERT_EQ(Dyadic::nearest<double>(exactly(a), exactly(b)), a / b);
    ASSERT_EQ(Dyadic::nearest<double>(exactly(std::abs(a)), one, true), std::sqrt(std::abs(a)));
    if (!std::isfinite(a * b)) continue;
    Dyadic product;
    product.add_product(a, b, -1);
    ASSERT_EQ(Dyadic::nearest<double>(product, one), -(a * b));
  }
}

TEST(Moments, RemovingWhatWasAddedGivesTheSameBytes) {
  Moments moments;
  moments.add(Moments::Pairs, 3, 0.1, -7);
  const std::string before = moments.bytes();
  for (const int weight : {1, -1}) {
    for (const double value : {1e308, -5e-324, std::nan("")})
      moments.add(Moments::Pairs, weight, value, value);
  }
  EXPECT_EQ(moments.bytes(), before);
  EXPECT_EQ(Moments(before).statistic("avg"), 0.1);
}

}  // namespace
}  // namespace pg_trickle::delta
