// A refresh's only way in: where the changes to a source since a frontier come from.
#pragma once

#include "pg_trickle/capture/buffer.hpp"

namespace pg_trickle::changes {

// What one stream table wants to know of one source.
struct Question {
  capture::Capture capture;
  capture::Columns columns;
  capture::Frontier since;
};

// Each change that the active snapshot sees and the frontier did not comes from exactly one of these.
class ChangeSource {
 public:
  // Gets a row of the wanted columns, in order, followed by its sign.
  using Visitor = std::function<void(TupleTableSlot*)>;

  virtual ~ChangeSource() = default;
  [[nodiscard]] virtual capture::Pending pending() const = 0;
  // `row` is a virtual slot to fill. False if the changes turned out incomplete.
  virtual bool read(TupleTableSlot* row, const Visitor& visit) const = 0;
};

// All of them as one.
std::unique_ptr<ChangeSource> open_changes(const Question& question);

}  // namespace pg_trickle::changes
