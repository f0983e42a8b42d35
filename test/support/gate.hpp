// Holds a query at a chosen row, so that a test can act in the middle of a refresh.
#pragma once

#include "support/checks.hpp"

namespace pg_trickle::test {

// Defines gate(int), which returns its argument. While the gate is closed, gate(13) waits.
class Gate {
 public:
  explicit Gate(Session keeper) : keeper_(std::move(keeper)) {
    keeper_.run(R"(CREATE FUNCTION gate(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$
                   BEGIN
                     IF n = 13 THEN PERFORM pg_advisory_lock_shared(13), pg_advisory_unlock_shared(13); END IF;
                     RETURN n;
                   END $$)");
  }

  // Closes the gate, sends `sql` and returns once it is waiting there.
  void hold(Session& session, const std::string& sql) {
    keeper_.run("SELECT pg_advisory_lock(13)");
    session.send(sql);
    wait_until_blocked(keeper_, session);
  }
  void open() { keeper_.run("SELECT pg_advisory_unlock(13)"); }

 private:
  Session keeper_;
};

}  // namespace pg_trickle::test
