// Which triggers a source needs, and whether it has them.
#pragma once

#include "pg_trickle/capture/registry.hpp"

namespace pg_trickle::capture {

// A trigger's name says which source it is for: arguments would be copied for every statement.
inline constexpr std::string_view kTriggerPrefix = "pgtrickle_";
SourceId source_named_in(std::string_view trigger_name);

// The insert trigger's condition calls capture_insert() in a form that no SQL text can produce.
inline constexpr CoercionForm kConditionForm = COERCE_SQL_SYNTAX;
// The first argument of that call.
struct TriggerAddress {
  Oid table;
  Oid trigger;
};

// Whether the triggers are untouched since they were placed, and still the ones that the source needs.
bool triggers_in_place(const Capture& capture);
// The member tables on which the capture lacks a working trigger.
std::vector<Oid> tables_lacking_triggers(const Capture& capture);
// The caller holds at least SHARE UPDATE EXCLUSIVE on those.
void place_triggers(Capture& capture);
// The same for just the tables that have joined the source.
void add_triggers(Capture& capture, const std::vector<Oid>& tables);
// These leave triggers in the catalog, doing nothing. The second finds for itself those of the tables that
// have left, and says whether there were any.
void release_triggers(Capture& capture, const std::vector<Oid>& tables);
bool release_spare_triggers(Capture& capture);
// Drops what triggers no capture uses, where that needs no wait.
void drop_unused_triggers();

}  // namespace pg_trickle::capture
