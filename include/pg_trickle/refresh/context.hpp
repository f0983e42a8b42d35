// What a statement means while pg_trickle is at work: to the planner, to scans of IMMEDIATE tables, and to
// the write guard. The hooks learn it here and nowhere else.
#pragma once

#include "pg_trickle/analyze/partitions.hpp"
#include "pg_trickle/pg/rows.hpp"

namespace pg_trickle::refresh {

class Overlay;
class RowSecurityCheck;
using PartitionLists = std::map<Oid, std::shared_ptr<const analyze::Partitions>>;

// What a scope leaves unset, it inherits.
struct Context {
  // Capture sees an IMMEDIATE table's stored rows, so a table that follows it by deltas must rest on those.
  // Any other read, as by a function, is current.
  struct Stored {
    Oid in_hand = InvalidOid;  // may be halfway through a refresh, so it is stored for inner scopes too
    std::set<Oid> tables{};
    bool tables_with_keys = false;
  };
  struct Fold {
    // Of the stream table, its stages and its IMMEDIATE sources. Statements read them through these.
    const std::map<Oid, std::shared_ptr<const Overlay>>* overlays;
    bool is_restricted = false;  // so the stages' other rows may be out of date
  };
  struct Write {
    Oid table;
    int trigger_depth;
  };
  struct Planning {
    // Of a delta: its changes and other named rows, or null.
    std::function<pg::RowStore*(std::string_view)> named_rows{};
    mutable bool has_begun = false;  // the queries of functions that the planner then calls are not ours
  };

  std::optional<std::vector<Oid>> refreshing{};
  // Our statements read no other partitions of these tables. Attaching one does not wait for a refresh, and
  // its rows would otherwise be counted now and again by the next.
  std::optional<PartitionLists> partitions{};
  std::optional<Stored> stored{};
  std::optional<Fold> fold{};
  std::optional<Write> write{};
  std::optional<Planning> planning{};
  std::optional<ParamListInfo> parameters{};  // of the statement being planned
  // Is told of the tables that functions open.
  std::optional<RowSecurityCheck*> security{};
};

class InContext : pg::Scope {
 public:
  explicit InContext(Context context)
      : context_(std::move(context)), outer_(std::exchange(innermost, this)) {}
  ~InContext() { innermost = outer_; }

  // From the innermost scope that sets the field, and passes the test if there is one. Null if none does.
  template <class Field>
  static const Field* find(std::optional<Field> Context::*field,
                           std::type_identity_t<std::function<bool(const Field&)>> test = nullptr) {
    for (const InContext* scope = innermost; scope != nullptr; scope = scope->outer_) {
      const std::optional<Field>& value = scope->context_.*field;
      if (value && (!test || test(*value))) return &*value;
    }
    return nullptr;
  }

 private:
  static inline const InContext* innermost = nullptr;
  Context context_;
  const InContext* outer_;
};

inline bool is_in_hand(Oid table) {
  const auto holds = [&](const Context::Stored& stored) { return stored.in_hand == table; };
  return InContext::find(&Context::stored, holds) != nullptr;
}

// Null unless a fold has one for the table.
inline std::shared_ptr<const Overlay> overlay_of_stage(Oid table) {
  const Context::Fold* fold = InContext::find(&Context::fold);
  return fold != nullptr && fold->overlays->contains(table) ? fold->overlays->at(table) : nullptr;
}

inline int trigger_depth() { return DatumGetInt32(PG(DirectFunctionCall1(pg_trigger_depth, 0))); }

}  // namespace pg_trickle::refresh
