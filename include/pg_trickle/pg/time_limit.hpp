// Work that is worth doing only if it is quick.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::pg {

// Cancels whatever is running when the time is up, unless the scope has ended. They cannot be nested.
class TimeLimit : Scope {
 public:
  explicit TimeLimit(int milliseconds) {
    is_up = 0;
    PG(enable_timeout_after(timer(), milliseconds));
  }
  ~TimeLimit() {
    disable_timeout(timer(), false);
    if (is_up != 0) QueryCancelPending = 0;
  }

  // By the latest one, rather than by the user.
  static bool has_caused(const Error& error) {
    return is_up != 0 && error.sqlstate() == ERRCODE_QUERY_CANCELED;
  }

 private:
  static TimeoutId timer() {
    static const TimeoutId id = RegisterTimeout(USER_TIMEOUT, [] {
      is_up = 1;
      QueryCancelPending = 1;
      InterruptPending = 1;
    });
    return id;
  }

  static inline volatile sig_atomic_t is_up = 0;
};

}  // namespace pg_trickle::pg
