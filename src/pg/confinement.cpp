#include "pg_trickle/pg/confinement.hpp"

#include "pg_trickle/pg/function_safety.hpp"
#include "pg_trickle/pg/leftovers.hpp"
#include "pg_trickle/pg/session.hpp"

// They would ask for the headers of libraries that only the server needs.
#undef ENABLE_GSS
#undef USE_OPENSSL
extern "C" {
#include <libpq/libpq.h>
}

namespace pg_trickle::pg {
namespace {

struct Level {
  Oid role;
  std::vector<Oid> functions{};
  std::optional<Leftovers> leftovers{};
  // A function's exception handler must not turn it into a result.
  std::optional<Error> refusal{};
};

std::vector<Level> levels;
// As the outermost level found them.
Host host;
Oid caller = InvalidOid;

// The executor announces a function just before it looks it up, and the planner does not.
Oid announced = InvalidOid;

const PQcommMethods* client = nullptr;

// No setting keeps INFO from the client.
void drop_notices() {
  static PQcommMethods filter;
  if (client != nullptr) return;
  filter = *(client = std::exchange(PqCommMethods, &filter));
  filter.putmessage = [](char type, const char* text, size_t length) {
    return type == 'N' ? 0 : client->putmessage(type, text, length);
  };
}

void send_notices_again() {
  if (client != nullptr &&
      std::ranges::all_of(levels, [](const Level& each) { return each.functions.empty(); }))
    PqCommMethods = std::exchange(client, nullptr);
}

void prepare_for_users_code(Level& level) {
  SessionOf::hide_lacking_settings();
  if (!level.leftovers && (MyBackendType == B_BG_WORKER || level.role != host.role))
    level.leftovers.emplace(PG(has_privs_of_role(caller, level.role)));
}

}  // namespace

Confinement::Confinement(Oid role) {
  if (levels.empty()) {
    host = {GetOuterUserId(), active_schemas()};
    caller = GetUserId();
  }
  levels.push_back({role});
}

Confinement::~Confinement() noexcept(false) {  // NOLINT(bugprone-exception-escape)
  std::optional<Leftovers> leftovers = std::move(levels.back().leftovers);
  levels.pop_back();
  send_notices_again();
  if (leftovers) unwinding() ? std::move(*leftovers).discard_at_abort() : leftovers->discard();
}

[[gnu::hot]] bool is_confined() { return !levels.empty(); }

[[gnu::hot]] std::span<const Oid> running_functions() {
  return levels.empty() ? std::span<const Oid>() : levels.back().functions;
}

[[gnu::hot]] void before_function_lookup(Oid function) {
  const bool locks = Leftovers::note_lookup(function);
  if (levels.empty()) return;
  announced = function;
  if (locks || function == F_CURRENT_SETTING_TEXT || function == F_CURRENT_SETTING_TEXT_BOOL ||
      function == F_SET_CONFIG)
    entry([] { prepare_for_users_code(levels.back()); });
}

[[gnu::hot]] bool must_watch(Oid function) {
  if (levels.empty()) {
    note_unwatched_use(function);
    return false;
  }
  const CatalogRow<FormData_pg_proc> row(PROCOID, function);
  if (!row || function < FirstNormalObjectId || row->prolang == ClanguageId ||
      row->prolang == INTERNALlanguageId)
    return false;
  // The planner does not inline what is watched, and it must go on inlining the expressions of indexes.
  return row->prolang != SQLlanguageId || std::exchange(announced, InvalidOid) == function ||
         (row->provolatile != PROVOLATILE_IMMUTABLE && !levels.back().functions.empty());
}

void enter_function(Oid function) {
  if (levels.empty()) return note_use(function, GetOuterUserId());
  Level& level = levels.back();
  if (auto refusal = admit_function(function, level.role, host)) {
    if (!level.functions.empty()) level.refusal = refusal;
    throw Error(*refusal);
  }
  prepare_for_users_code(level);
  if (!PG(has_privs_of_role(caller, level.role))) drop_notices();
  level.functions.push_back(function);
}

void leave_function(bool failed) {
  if (levels.empty() || levels.back().functions.empty()) return;
  Level& level = levels.back();
  level.functions.pop_back();
  if (!level.functions.empty()) return;
  send_notices_again();
  if (const auto refusal = std::exchange(level.refusal, std::nullopt); refusal && !failed)
    throw Error(*refusal);
}

}  // namespace pg_trickle::pg
