#include "pg_trickle/delta/moments.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>

namespace pg_trickle::delta {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

double quotient(const Dyadic& dividend, const Dyadic& divisor, bool root = false) {
  return Dyadic::nearest<double>(dividend, divisor, root);
}

}  // namespace

Moments::Order Moments::order_for(std::string_view function) {
  if (function == "sum" || function == "avg") return Sums;
  if (function.starts_with("var") || function.starts_with("stddev")) return Squares;
  return function == "corr" || function.starts_with("covar_") || function.starts_with("regr_") ? Pairs : None;
}

Moments::Moments(std::pmr::memory_resource* memory)
    : sums_{Dyadic(memory), Dyadic(memory), Dyadic(memory), Dyadic(memory), Dyadic(memory)} {}

// The first word has a bit for each count that is not zero. Those follow, and then the sums.
Moments::Moments(std::string_view bytes) : Moments() {
  std::vector<int32_t> all(bytes.size() / sizeof(int32_t));
  if (all.empty()) throw std::invalid_argument("too short");
  std::memcpy(all.data(), bytes.data(), all.size() * sizeof(int32_t));
  std::span<const int32_t> words = std::span(all).subspan(1);
  for (int i = 0; i < Counts; ++i) {
    if ((all[0] >> i & 1) == 0) continue;
    if (words.size() < 2) throw std::invalid_argument("too short");
    std::memcpy(&counts_[i], words.data(), sizeof(int64_t));
    words = words.subspan(2);
  }
  for (Dyadic& sum : sums_) sum.read(words);
}

std::string Moments::bytes() const {
  std::vector<int32_t> words{0};
  for (int i = 0; i < Counts; ++i) {
    if (counts_[i] == 0) continue;
    words[0] |= 1 << i;
    words.resize(words.size() + 2);
    std::memcpy(&words[words.size() - 2], &counts_[i], sizeof(int64_t));
  }
  for (const Dyadic& sum : sums_) sum.write(words);
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int32_t)};
}

void Moments::add(Order order, int32_t weight, double y, double x) {
  const auto add_one = [&](int variable, double value) {
    if (!std::isfinite(value)) {
      counts_[variable * Specials + (std::isnan(value) ? NotANumber : value > 0 ? Above : Below)] += weight;
      return false;
    }
    sums_[SumY + variable].add(value, weight);
    if (order >= Squares) sums_[SumYY + variable].add_product(value, value, weight);
    return true;
  };
  counts_[Rows] += weight;
  if (y == 0 && std::signbit(y)) counts_[NegativeZeros] += weight;
  const bool finite = add_one(Y, y);
  if (order == Pairs && add_one(X, x) && finite) sums_[SumXY].add_product(x, y, weight);
}

Moments& Moments::operator+=(const Moments& other) {
  for (size_t i = 0; i < counts_.size(); ++i) counts_[i] += other.counts_[i];
  for (size_t i = 0; i < sums_.size(); ++i) sums_[i] += other.sums_[i];
  return *this;
}

Moments& Moments::operator*=(int32_t weight) {
  for (int64_t& count : counts_) {
    if (__builtin_mul_overflow(count, weight, &count)) throw std::overflow_error("too many rows");
  }
  for (Dyadic& sum : sums_) sum = sum * Dyadic(weight, 0);
  return *this;
}

std::optional<double> Moments::special_sum(Variable variable) const {
  const auto has = [&](int special) { return counts_[int{variable} * Specials + special] > 0; };
  if (has(NotANumber) || (has(Above) && has(Below))) return kNaN;
  if (has(Above) || has(Below)) return has(Above) ? kInfinity : -kInfinity;
  return std::nullopt;
}

Dyadic Moments::spread(Variable a, Variable b) const {
  return rows() * sums_[a == b ? SumYY + int{a} : int{SumXY}] - sums_[a] * sums_[b];
}

std::optional<double> Moments::statistic(std::string_view function) const {
  if (function == "regr_count") return static_cast<double>(counts_[Rows]);
  const bool sample = function.ends_with("_samp") || function == "variance" || function == "stddev";
  if (counts_[Rows] <= (sample ? 1 : 0)) return std::nullopt;
  if (function.starts_with("sum")) {
    if (const auto special = special_sum(Y)) return special;
    if (counts_[NegativeZeros] == counts_[Rows]) return -0.0;
    return function.ends_with(kSinglePrecision) ? Dyadic::nearest<float>(sums_[SumY], {1, 0})
                                                : quotient(sums_[SumY], {1, 0});
  }
  if (function.find("avg") != std::string_view::npos) {
    const Variable variable = function == "regr_avgx" ? X : Y;
    const auto special = special_sum(variable);
    return special ? *special : quotient(sums_[variable], rows());
  }
  const auto spread_over = [&](Variable a, Variable b, const Dyadic& divisor) {
    return special_sum(a) || special_sum(b) ? kNaN
                                            : quotient(spread(a, b), divisor, function.starts_with("stddev"));
  };
  if (function.starts_with("regr_sx") || function == "regr_syy")
    return spread_over(function == "regr_syy" ? Y : X, function == "regr_sxx" ? X : Y, rows());
  if (order_for(function) == Squares || function.starts_with("covar_"))
    return spread_over(Y, function.starts_with("covar_") ? X : Y, rows() * rows(sample ? 1 : 0));
  return regression(function);
}

std::optional<double> Moments::regression(std::string_view function) const {
  const Dyadic xx = spread(X, X);
  const Dyadic yy = spread(Y, Y);
  const Dyadic xy = spread(X, Y);
  const bool level = !special_sum(Y) && yy.sign() == 0;
  if ((!special_sum(X) && xx.sign() == 0) || (level && function == "corr")) return std::nullopt;
  if (level && function == "regr_r2") return 1;
  if (special_sum(X) || special_sum(Y)) return kNaN;
  if (function == "corr") return xy.sign() * quotient(xy * xy, xx * yy, true);
  if (function == "regr_r2") return quotient(xy * xy, xx * yy);
  if (function == "regr_slope") return quotient(xy, xx);
  if (function == "regr_intercept") return quotient(sums_[SumY] * xx - sums_[SumX] * xy, rows() * xx);
  throw std::invalid_argument("no such statistic");
}

}  // namespace pg_trickle::delta
