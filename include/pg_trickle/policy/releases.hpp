// What differs between the minor releases of PostgreSQL.
#pragma once

#include <optional>
#include <string_view>

namespace pg_trickle::policy {

// The first usable release of the same major version, if `server_version_num` is older than that.
//
// Before 15.6 and 16.2, a MERGE that moves a row between partitions fires the update trigger as well as those
// for the delete and the insert. Before 15.8 and 16.4, a write fails if a trigger that it has queued is gone.
constexpr std::optional<std::string_view> required_release(int server_version_num) {
  if (server_version_num < 150008) return "15.8";
  if (server_version_num >= 160000 && server_version_num < 160004) return "16.4";
  return std::nullopt;
}

// Before 15.9 and 16.5, only a superuser's connection can change its session user.
constexpr bool guards_session_user(int server_version_num) {
  return server_version_num < 150009 || (server_version_num >= 160000 && server_version_num < 160005);
}

}  // namespace pg_trickle::policy
