#include "pg_trickle/delta/dyadic.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

namespace pg_trickle::delta {
namespace {

constexpr int kDigitBits = 32;
constexpr int kMantissaBits = std::numeric_limits<double>::digits;
// No sum of products of two floats has a digit further out.
constexpr int kMaxPosition = 80;

int64_t mantissa_of(double value, int& exponent) {
  const double fraction = std::frexp(value, &exponent);
  exponent -= kMantissaBits;
  return static_cast<int64_t>(fraction * static_cast<double>(int64_t{1} << kMantissaBits));
}

// Halfway from a float that is not negative to the next, and whether a tie there goes to the next.
template <class Float>
std::pair<Dyadic, bool> midpoint_above(Float value) {
  using Limits = std::numeric_limits<Float>;
  const int exponent =
      std::max(value > 0 ? std::ilogb(value) + 1 : Limits::min_exponent, Limits::min_exponent) -
      Limits::digits;
  const auto units = static_cast<int64_t>(std::ldexp(value, -exponent));
  return {Dyadic(2 * units + 1, exponent - 1), units % 2 != 0};
}

}  // namespace

void Dyadic::add_at(__int128 value, int position) {
  if (value == 0) return;
  if (digits_.empty()) low_ = position;
  if (position < low_) {
    digits_.insert(digits_.begin(), low_ - position, 0);
    low_ = position;
  }
  for (size_t i = position - low_; value != 0; ++i) {
    if (i >= digits_.size()) digits_.resize(i + 2);
    value += digits_[i];
    digits_[i] = static_cast<int32_t>(value);
    value = (value - digits_[i]) >> kDigitBits;
  }
}

void Dyadic::add_scaled(int64_t mantissa, int exponent, int32_t weight) {
  const int shift = exponent & (kDigitBits - 1);
  add_at((static_cast<__int128>(mantissa) * weight) << shift, (exponent - shift) / kDigitBits);
}

void Dyadic::add(double value, int32_t weight) {
  int exponent = 0;
  const int64_t mantissa = mantissa_of(value, exponent);
  add_scaled(mantissa, exponent, weight);
}

void Dyadic::add_product(double a, double b, int32_t weight) {
  int of_a = 0;
  int of_b = 0;
  const __int128 product = static_cast<__int128>(mantissa_of(a, of_a)) * mantissa_of(b, of_b);
  const __int128 high = product >> kMantissaBits;
  add_scaled(static_cast<int64_t>(high), of_a + of_b + kMantissaBits, weight);
  add_scaled(static_cast<int64_t>(product - (high << kMantissaBits)), of_a + of_b, weight);
}

Dyadic& Dyadic::operator+=(const Dyadic& other) {
  for (int i = 0; i < std::ssize(other.digits_); ++i) add_at(other.digits_[i], other.low_ + i);
  return *this;
}

Dyadic Dyadic::operator-(const Dyadic& other) const {
  Dyadic difference = other * Dyadic(-1, 0);
  difference += *this;
  return difference;
}

Dyadic Dyadic::operator*(const Dyadic& other) const {
  Dyadic product;
  product.digits_.reserve(digits_.size() + other.digits_.size() + 2);
  for (int i = 0; i < std::ssize(digits_); ++i) {
    for (int k = 0; k < std::ssize(other.digits_); ++k)
      product.add_at(static_cast<__int128>(digits_[i]) * other.digits_[k], low_ + i + other.low_ + k);
  }
  return product;
}

std::span<const int32_t> Dyadic::significant(int& low) const {
  std::span<const int32_t> digits(digits_);
  while (!digits.empty() && digits.back() == 0) digits = digits.first(digits.size() - 1);
  for (low = digits.empty() ? 0 : low_; !digits.empty() && digits[0] == 0; ++low) digits = digits.subspan(1);
  return digits;
}

int Dyadic::sign() const {
  int low = 0;
  const auto digits = significant(low);
  return digits.empty() ? 0 : digits.back() > 0 ? 1 : -1;
}

double Dyadic::approximate(int& exponent) const {
  int low = 0;
  const auto digits = significant(low);
  const auto used = std::min<int>(3, static_cast<int>(digits.size()));
  __int128 top = 0;
  for (int i = 1; i <= used; ++i) top = (top << kDigitBits) + digits[digits.size() - i];
  exponent = kDigitBits * (low + static_cast<int>(digits.size()) - used);
  return std::abs(static_cast<double>(top));
}

void Dyadic::write(std::vector<int32_t>& words) const {
  int low = 0;
  const auto digits = significant(low);
  words.push_back(low * (1 << 16) + static_cast<int32_t>(digits.size()));
  words.insert(words.end(), digits.begin(), digits.end());
}

void Dyadic::read(std::span<const int32_t>& words) {
  const int size = words.empty() ? 0 : words[0] & 0xffff;
  low_ = words.empty() ? 0 : words[0] >> 16;
  if (size >= std::ssize(words) || low_ < -kMaxPosition || low_ + size > kMaxPosition)
    throw std::invalid_argument("not an exact number");
  digits_.assign(words.begin() + 1, words.begin() + 1 + size);
  words = words.subspan(1 + size);
}

// An estimate in floats is off by a few steps at most, which exact comparisons then take.
template <class Float>
Float Dyadic::nearest(const Dyadic& dividend, const Dyadic& divisor, bool root) {
  const int sign = dividend.sign() * divisor.sign();
  if (divisor.sign() == 0 || (root && sign < 0)) throw std::invalid_argument("not a real number");
  if (sign == 0) return 0;
  int above = 0;
  int below = 0;
  const double ratio = dividend.approximate(above) / divisor.approximate(below);
  const double estimate =
      root ? std::ldexp(std::sqrt(ratio), (above - below) / 2) : std::ldexp(ratio, above - below);
  constexpr Float kLargest = std::numeric_limits<Float>::max();
  const Dyadic signed_divisor = divisor * Dyadic(sign, 0);
  const auto rounds_past = [&](Float value) {
    const auto [middle, odd] = midpoint_above(value);
    const int excess =
        (dividend - signed_divisor * (root ? middle * middle : middle)).sign() * dividend.sign();
    return excess > 0 || (excess == 0 && odd);
  };
  auto value = static_cast<Float>(std::min<double>(estimate, kLargest));
  for (; rounds_past(value); value = std::nextafter(value, kLargest)) {
    if (value == kLargest) throw std::overflow_error("overflow");
  }
  while (value > 0 && !rounds_past(std::nextafter(value, Float{0}))) value = std::nextafter(value, Float{0});
  return sign > 0 ? value : -value;
}

template float Dyadic::nearest<float>(const Dyadic&, const Dyadic&, bool);
template double Dyadic::nearest<double>(const Dyadic&, const Dyadic&, bool);

}  // namespace pg_trickle::delta
