// Packs one statement's changes to one table into records, and appends them to the source's buffer.
#pragma once

#include "pg_trickle/capture/target.hpp"
#include "pg_trickle/catalog/gap.hpp"

namespace pg_trickle::capture {

// This is the writer's hot path, so it raises errors the server's way, and has no destructor. What it
// allocates lasts as long as the memory context in which it was made.
class Recorder {
 public:
  explicit Recorder(Target& target);

  // Either row may be null.
  void add(TupleTableSlot* before, TupleTableSlot* after);
  void finish();
  void mark_gap(catalog::Gap::Cause cause);

 private:
  void append(const void* bytes, size_t length);
  void append_change(int8 sign, TupleTableSlot* row);
  void append_value(Datum value, const Field& field);
  bool same_fields(TupleTableSlot* before, TupleTableSlot* after) const;
  Relation open_segment();
  bool has_room(Relation segment, int length) const;
  void write(int length);

  Target& target_;
  // Copies, since a statement run by this one can reload the target.
  std::span<Field> fields_;
  int width_;
  int header_;
  StringInfoData record_{};
  int32 changes_ = 0;
  bool full_ = false;  // it has marked a gap, and records nothing more
};

// Makes every reader of the source rebuild once this transaction is visible to it.
void mark_gap(SourceId source, catalog::Gap::Cause cause);
// Call when this transaction has read buffers: a gap that it marked before then may have been consumed.
void note_buffers_read();

}  // namespace pg_trickle::capture
