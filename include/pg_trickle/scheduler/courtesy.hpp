// A transaction that wakes on a refresh's core would wait for the kernel's next tick, some milliseconds away.
// With a lower priority, the refresh could lose its core while it holds a lock that writers need. So it keeps
// its priority, and offers the core at short intervals, when it holds no such lock. This needs no server, and
// does nothing but on Linux.
#pragma once

namespace pg_trickle::scheduler {

// For one job of a single-threaded process, in which it takes over SIGRTMIN.
class Courtesy {
 public:
  // `may_yield` is called in a signal handler.
  explicit Courtesy(bool (*may_yield)());
  ~Courtesy();
  Courtesy(const Courtesy&) = delete;
  Courtesy& operator=(const Courtesy&) = delete;
};

}  // namespace pg_trickle::scheduler
