// Packs one statement's changes to one table into records.
#pragma once

#include "pg_trickle/capture/record.hpp"
#include "pg_trickle/capture/target.hpp"

namespace pg_trickle::capture {

// This is the writer's hot path, so it raises errors the server's way, and has no destructor. What it
// allocates lasts as long as the memory context in which it was made.
class Recorder {
 public:
  // `command` writes the rows, though the statements that it sets off move the current one on.
  Recorder(Target& target, CommandId command);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  // Either row may be null.
  void add(TupleTableSlot* before, TupleTableSlot* after);
  void finish();
  // The changes that it has yet to write, until the next.
  [[nodiscard]] std::optional<Entry> unfinished() const;

 private:
  char* reserve(size_t length);
  void append_byte(uint8 byte);
  void append_bytes(const void* bytes, size_t length);
  void append_value(TupleTableSlot* row, const Field& field, Tag if_out_of_line);
  void append_varying(varlena* value, Tag if_out_of_line);
  [[nodiscard]] Entry entry_of(int32 changes, int start, int end) const;
  void write(int length);

  void grow(size_t length);

  // Most statements change one narrow row, and need no allocation beyond these.
  std::array<Field, 8> few_fields_;
  std::array<char, 96> few_bytes_;

  Target& target_;
  CommandId command_;
  size_t place_ = 0;  // from list_recorder()
  MemoryContext memory_ = CurrentMemoryContext;
  // Copies, since a statement run by this one can reload the target.
  std::span<Field> fields_;
  int width_;
  int header_;
  StringInfoData record_{};
  int32 changes_ = 0;
  size_t change_bytes_ = 0;  // of the current change's varying values, as a reader gets them
  bool full_ = false;        // it has marked a gap, and records nothing more
};

}  // namespace pg_trickle::capture
