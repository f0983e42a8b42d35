// Why a stream table does not answer a query. Code tests the cause; the words are for people alone.
#pragma once

#include <string>

namespace pg_trickle::matching {

struct Obstacle {
  // Of two attempts at a match, the one with the later cause came closer.
  enum Cause {
    None,
    // The table's query does not give the rows.
    OtherJoins,
    Volatile,
    Cursor,
    Condition,
    Grouping,
    DroppedRows,
    Order,
    Column,
    Aggregate,
    Guards,
    // The table may answer nothing.
    NotEnabled,
    Owner,
    Recomputed,
    Session,
    Children,
    Failed,
    // Not this statement, or not now.
    Writes,
    SwitchedOff,
    Cost,
    AnotherTable,
    Setting,
    Function,
    Locked,
    Outdated,
    NoFold,
  };

  Cause cause = None;
  std::string object{};

  explicit operator bool() const { return cause != None; }
  [[nodiscard]] std::string words() const;
};

}  // namespace pg_trickle::matching
