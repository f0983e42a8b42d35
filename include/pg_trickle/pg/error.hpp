// The error bridge. ereport jumps past destructors, so:
//   1. every server call that can raise goes through call() or PG(), which turn an error into an Error;
//   2. every entry point and callback goes through entry(), which turns an exception back into an error;
//   3. only in_subtransaction() or a worker's abort may swallow an Error, and decides by its SQLSTATE;
//   4. destructors never raise, but for those marked noexcept(false), while nothing unwinds.
#pragma once

#include <exception>
#include <type_traits>

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::pg {

class Error : public std::exception {
 public:
  Error(int sqlstate, const std::string& message, const std::string& detail = {},
        const std::string& hint = {});
  // Takes the error that the server is raising.
  static Error take_current(MemoryContext resume_in);

  [[nodiscard]] const char* what() const noexcept override { return data_->message; }
  [[nodiscard]] int sqlstate() const { return data_->sqlerrcode; }
  [[nodiscard]] ErrorData* data() const { return data_.get(); }

 private:
  Error() = default;
  std::shared_ptr<ErrorData> data_;
};

// Runs `body`, which must hold nothing with a destructor while it is inside the server.
template <class Body>
auto call(Body&& body) -> decltype(body()) {
  struct RestoreStack {
    sigjmp_buf* outer = PG_exception_stack;
    ~RestoreStack() { PG_exception_stack = outer; }
  } const restore;
  ErrorContextCallback* const callbacks = error_context_stack;
  MemoryContextData* const context = CurrentMemoryContext;
  sigjmp_buf landing;
  if (sigsetjmp(landing, 0) != 0) {
    PG_exception_stack = restore.outer;
    error_context_stack = callbacks;
    throw Error::take_current(context);
  }
  PG_exception_stack = &landing;
  return body();
}

// Must be called from a catch block. The result lives in the current memory context.
ErrorData* current_exception_as_error() noexcept;
[[noreturn]] void raise(ErrorData* error);

template <class Body>
auto entry(Body&& body) -> decltype(body()) {
  ErrorData* error = nullptr;
  try {
    return body();
  } catch (...) {
    error = current_exception_as_error();
  }
  raise(error);
}

void notice(const std::string& message, const std::string& detail = {}, const std::string& hint = {});
void warn(const std::string& message, const std::string& detail, const std::string& hint);
void log(const std::string& message);
void check_for_interrupts();

// Whether the rows or the SQL are at fault, rather than the server, a lock or a cancellation.
bool is_query_error(const Error& error);
// Returns such an error of `body`, and throws any other. Whatever `body` left undone must be rolled back.
std::optional<Error> query_error_in(const std::function<void()>& body);
// Whether one more sub-transaction that writes still fits this backend's cache of them. Past that, every
// snapshot on the server gets slower.
bool subtransaction_fits();
// Rolls back and rethrows if `body` throws.
void in_subtransaction(const std::function<void()>& body);
// The same, but false after a query's error. A parallel query can have no sub-transaction.
bool succeeds(const std::function<void()>& body);

}  // namespace pg_trickle::pg

// One guarded server expression. Its arguments must not be temporaries with destructors.
#define PG(...) ::pg_trickle::pg::call([&] { return __VA_ARGS__; })

#define PG_TRICKLE_EXPORT extern "C" __attribute__((visibility("default")))

// Defines the SQL-callable symbol pg_trickle_<name>; the body follows and sees `fcinfo`.
#define PG_TRICKLE_FUNCTION(name)                                         \
  static Datum name##_body(FunctionCallInfo fcinfo);                      \
  PG_TRICKLE_EXPORT const Pg_finfo_record* pg_finfo_pg_trickle_##name() { \
    static const Pg_finfo_record info = {1};                              \
    return &info;                                                         \
  }                                                                       \
  PG_TRICKLE_EXPORT Datum pg_trickle_##name(FunctionCallInfo fcinfo) {    \
    return ::pg_trickle::pg::entry([&] { return name##_body(fcinfo); });  \
  }                                                                       \
  static Datum name##_body([[maybe_unused]] FunctionCallInfo fcinfo)
