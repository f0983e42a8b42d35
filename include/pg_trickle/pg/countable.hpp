// Integers, dates and timestamps: the types whose values can be counted off, as an int64 in the same order.
#pragma once

#include <numeric>

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::pg {

inline bool is_countable(Oid type) {
  return type == INT2OID || type == INT4OID || type == INT8OID || type == DATEOID || type == TIMESTAMPOID ||
         type == TIMESTAMPTZOID;
}

inline int64 number_of(Datum value, Oid type) {
  if (type == INT2OID) return DatumGetInt16(value);
  return type == INT4OID || type == DATEOID ? DatumGetInt32(value) : DatumGetInt64(value);
}

// The least and the greatest, keeping well away from the times at which arithmetic overflows.
inline std::pair<int64, int64> ordinary_values(Oid type) {
  constexpr int64 kDaysBack = 1990 * 365;
  constexpr int64 kDaysAhead = 7990 * 365;
  if (type == INT2OID) return {PG_INT16_MIN, PG_INT16_MAX};
  if (type == INT4OID) return {PG_INT32_MIN, PG_INT32_MAX};
  if (type == INT8OID) return {PG_INT64_MIN, PG_INT64_MAX};
  const int64 day = type == DATEOID ? 1 : USECS_PER_DAY;
  return {-kDaysBack * day, kDaysAhead * day};
}

// The least number from `low` to `high` for which `test` holds, given that it then goes on holding, and that
// it holds for `high`.
inline int64 first_where(int64 low, int64 high, const std::function<bool(int64)>& test) {
  while (low < high) {
    const int64 middle = std::midpoint(low, high);
    if (test(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return high;
}

}  // namespace pg_trickle::pg
