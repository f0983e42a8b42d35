// A standby ends the whole session for a recovery conflict that finds it in a sub-transaction. The reader
// never asked for ours, so such a conflict must cost it no more than the statement.
#include "pg_trickle/pg/internals.hpp"

#include <csignal>

namespace pg_trickle::pg {
namespace {

volatile std::sig_atomic_t signalled = 0;
volatile std::sig_atomic_t cancelled_for_signal = 0;

// What the signal is for stays in shared memory, until the server's own handler looks.
void put_off_signal(int /*signal*/) {
  const int saved = errno;
  if (signalled == 0 && QueryCancelPending == 0) {
    cancelled_for_signal = 1;
    QueryCancelPending = 1;
    InterruptPending = 1;
  }
  signalled = 1;
  SetLatch(MyLatch);
  errno = saved;
}

}  // namespace

bool in_yielding_subtransaction(const std::function<void()>& body) {
  if (!RecoveryInProgress() || IsSubTransaction()) {
    in_subtransaction(body);
    return true;
  }
  struct sigaction ours {};
  struct sigaction servers {};
  ours.sa_handler = put_off_signal;
  ours.sa_flags = SA_RESTART;
  signalled = 0;
  cancelled_for_signal = 0;
  sigaction(SIGUSR1, &ours, &servers);
  std::exception_ptr failure;
  bool was_cancelled = false;
  try {
    check_for_interrupts();
    in_subtransaction(body);
  } catch (const Error& error) {
    failure = std::current_exception();
    was_cancelled = error.sqlstate() == ERRCODE_QUERY_CANCELED;
  } catch (...) {
    failure = std::current_exception();
  }
  sigaction(SIGUSR1, &servers, nullptr);
  // If our request is still pending, then whatever ended the body was something else.
  const bool yielded = cancelled_for_signal != 0 && QueryCancelPending == 0 && was_cancelled;
  if (cancelled_for_signal != 0) QueryCancelPending = 0;
  if (signalled != 0) std::raise(SIGUSR1);
  if (failure && !yielded) std::rethrow_exception(failure);
  check_for_interrupts();
  return !yielded;
}

}  // namespace pg_trickle::pg
