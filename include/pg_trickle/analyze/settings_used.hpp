// The settings that the server's own functions and casts consult.
#pragma once

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::analyze {

using SettingNames = std::set<std::string>;
// Stands for whatever else a function that is not immutable may ask of the session, such as its role.
inline constexpr const char* kTheSession = "the session";

struct Call {
  Oid function;
  std::vector<Node*> arguments{};  // none if they are not known
  std::vector<Oid> inputs{};       // their types, or those of their fields for a record
  std::vector<Oid> outputs{};
};

// For a built-in function. One that is not known to be harmless asks for kTheSession.
SettingNames settings_used(const Call& call);
// For adding this interval to a time with a zone.
SettingNames settings_to_add(Node* interval);

enum class Form { Printed, Parsed, Json };
// For turning values of these types into text or JSON, or text into them.
SettingNames settings_to_convert(const std::vector<Oid>& types, Form form);
// For reading this very text as a value of the type.
SettingNames settings_to_read(std::string literal, Oid type);

// The date that `node` takes through a time with a zone and back, as to_char(day, 'YYYY') does, so that the
// zone cancels out. Null if it does no such thing.
Node* date_in_round_trip(Node* node);

}  // namespace pg_trickle::analyze
