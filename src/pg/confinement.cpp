#include "pg_trickle/pg/confinement.hpp"

#include "pg_trickle/pg/function_safety.hpp"
#include "pg_trickle/pg/leftovers.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/session.hpp"
#include "pg_trickle/pg/session_user.hpp"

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
  std::function<bool(Oid)> is_chosen{};
  // To return to, while the outermost function runs as its own owner.
  Oid user = InvalidOid;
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

void switch_user(Oid role) {
  Oid user = InvalidOid;
  int flags = 0;
  GetUserIdAndSecContext(&user, &flags);
  SetUserIdAndSecContext(role, flags);
}

// The JSON functions look for such a cast as they run, and call it without an expression.
bool is_unnamed_json_cast(const FmgrInfo& call, const CatalogRow<FormData_pg_proc>& function) {
  return call.fn_expr == nullptr && function->prorettype == JSONOID;
}

// A source's owner can have the server call a function that the query never named: a cast to json, or one in
// an index or a constraint, which the planner folds. It must not gain the privileges of the table's owner.
void withhold_privileges(const FmgrInfo& call, Level& level) {
  const CatalogRow<FormData_pg_proc> function(PROCOID, call.fn_oid);
  if (!level.is_chosen || function->prosecdef || GetUserId() != level.role ||
      PG(has_privs_of_role(function->proowner, level.role)))
    return;
  const bool is_cast = is_unnamed_json_cast(call, function);
  if (!is_cast && (function->provolatile != PROVOLATILE_IMMUTABLE || level.is_chosen(call.fn_oid))) return;
  if (PG(has_privs_of_role(level.role, function->proowner))) {
    level.user = level.role;
    switch_user(function->proowner);
  } else if (is_cast) {
    const std::string name = PG(format_procedure_qualified(call.fn_oid));
    throw Error(ERRCODE_INSUFFICIENT_PRIVILEGE,
                fmt::format("function {} cannot safely run as {}", name, role_name(level.role)),
                fmt::format("It is a cast to json that belongs to {}, and the query does not name it.",
                            role_name(function->proowner)),
                fmt::format("Have it run as its owner: ALTER FUNCTION {} SECURITY DEFINER SET search_path = "
                            "public, pg_temp",
                            name));
  }
}

void refuse_what_belongs_to_the_session(Oid function, Level& level) {
  if (!level.leftovers || !level.leftovers->note_use(function)) return;
  throw Error(ERRCODE_INSUFFICIENT_PRIVILEGE,
              fmt::format("{}() cannot run as {} in this session", PG(get_func_name(function)),
                          role_name(level.role)),
              "It could reach the session's own cursors or advisory locks.",
              "Use a session that has none, or one of the stream table's owner.");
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
  if (leftovers) leftovers->reveal_cursors();
  send_notices_again();
  if (leftovers) unwinding() ? std::move(*leftovers).discard_at_abort() : leftovers->discard();
}

[[gnu::hot]] bool is_confined() { return !levels.empty(); }

[[gnu::hot]] std::span<const Oid> running_functions() {
  return levels.empty() ? std::span<const Oid>() : levels.back().functions;
}

void set_chosen_functions(std::function<bool(Oid)> is_chosen) {
  levels.back().is_chosen = std::move(is_chosen);
}

[[gnu::hot]] void before_function_lookup(Oid function) {
  const bool leaves_traces = Leftovers::note_lookup(function);
  announced = function;
  if (levels.empty()) return;
  if (leaves_traces || function == F_CURRENT_SETTING_TEXT || function == F_CURRENT_SETTING_TEXT_BOOL ||
      function == F_SET_CONFIG) {
    entry([&] {
      prepare_for_users_code(levels.back());
      refuse_what_belongs_to_the_session(function, levels.back());
    });
  }
}

[[gnu::hot]] bool must_watch(Oid function) {
  if (levels.empty()) return note_lookup(function, std::exchange(announced, InvalidOid) == function);
  const CatalogRow<FormData_pg_proc> row(PROCOID, function);
  if (!row || function < FirstNormalObjectId || row->prolang == ClanguageId ||
      row->prolang == INTERNALlanguageId)
    return false;
  // It may be a cast, which nothing announces.
  if (row->prorettype == JSONOID && row->pronargs == 1) return true;
  // The planner does not inline what is watched, and it must go on inlining the expressions of indexes.
  return row->prolang != SQLlanguageId || std::exchange(announced, InvalidOid) == function ||
         (row->provolatile != PROVOLATILE_IMMUTABLE &&
          (!levels.back().functions.empty() || has_callers_session_user()));
}

void enter_function(const FmgrInfo& call) {
  if (levels.empty()) return note_use(call, GetOuterUserId());
  Level& level = levels.back();
  if (auto refusal = admit_function(call, level.role, host)) {
    if (!level.functions.empty()) level.refusal = refusal;
    throw Error(*refusal);
  }
  prepare_for_users_code(level);
  const bool is_trusted = PG(has_privs_of_role(caller, level.role));
  if (level.functions.empty()) {
    withhold_privileges(call, level);
    if (level.leftovers) level.leftovers->hide_cursors();
  }
  if (!is_trusted) drop_notices();
  level.functions.push_back(call.fn_oid);
}

void leave_function(const FmgrInfo& call, bool failed) {
  if (!failed) note_return(call);
  if (levels.empty() || levels.back().functions.empty()) return;
  Level& level = levels.back();
  level.functions.pop_back();
  if (!level.functions.empty()) return;
  if (level.user != InvalidOid) switch_user(std::exchange(level.user, InvalidOid));
  if (level.leftovers) level.leftovers->reveal_cursors();
  send_notices_again();
  if (const auto refusal = std::exchange(level.refusal, std::nullopt); refusal && !failed)
    throw Error(*refusal);
}

}  // namespace pg_trickle::pg
