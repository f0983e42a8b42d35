// What one capture trigger needs to know, kept until a relation named in it changes.
#pragma once

#include "pg_trickle/capture/registry.hpp"
#include "pg_trickle/pg/cache.hpp"

namespace pg_trickle::capture {

struct Field {
  int position;  // in the trigger's table, which may order its columns unlike the source
  int16 length;
  bool by_value;
};

struct Target {
  std::optional<pg::Watch> watch{};  // empty until it is loaded
  SourceId source{};
  Oid table = InvalidOid;
  bool ours = false;  // the trigger calls our function; its name alone proves nothing
  bool capturing = false;
  Oid segment = InvalidOid;
  bool beside_intake = false;  // its segment is stored as the intake is
  int64 retired_bytes = 0;
  std::string layout;  // how each of its records begins
  std::vector<Field> fields;
  int width = 0;  // leading columns to deform

  [[nodiscard]] bool is_current() const { return watch && watch->is_current(); }
};

// The result stays at its address, but the next call may change it.
Target& target_of(const Trigger& trigger, Relation table);

}  // namespace pg_trickle::capture
