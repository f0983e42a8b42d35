#include "pg_trickle/pg/confinement.hpp"

#include "pg_trickle/pg/function_safety.hpp"
#include "pg_trickle/pg/functions.hpp"
#include "pg_trickle/pg/leftovers.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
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
  std::shared_ptr<const std::set<Oid>> chosen{};
  // How many functions were running when one began to run as its own owner.
  std::optional<size_t> switched_at{};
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
bool is_unnamed_json_cast(const FmgrInfo& call, const Function& function) {
  return call.fn_expr == nullptr && function->prorettype == JSONOID;
}

bool is_being_folded(const FmgrInfo& call, const Function& function) {
  return function->provolatile == PROVOLATILE_IMMUTABLE && call.fn_expr != nullptr &&
         IsA(call.fn_expr, FuncExpr) &&
         std::ranges::all_of(items(castNode(FuncExpr, call.fn_expr)->args),
                             [](const Node* argument) { return IsA(argument, Const); });
}

// A source's owner can have the server call a function that the query never named: a cast to json, or one
// with constant arguments in an index or in extended statistics, which the planner folds. It must
// not gain the privileges of the table's owner. Nor may that owner gain its owner's.
std::optional<Error> withhold_privileges(const FmgrInfo& call, Level& level) {
  const Function function(call.fn_oid);
  if (!level.chosen || function->prosecdef || GetUserId() != level.role ||
      PG(has_privs_of_role(function->proowner, level.role)))
    return std::nullopt;
  const bool is_cast = is_unnamed_json_cast(call, function);
  // A trigger on the stream table is its owner's choice, with all that it calls.
  if (!is_cast && (!is_being_folded(call, function) || level.chosen->contains(call.fn_oid) ||
                   (!level.functions.empty() && !level.chosen->contains(level.functions.front()))))
    return std::nullopt;
  if (PG(has_privs_of_role(level.role, function->proowner))) {
    level.switched_at = level.functions.size();
    switch_user(function->proowner);
    return std::nullopt;
  }
  const std::string name = PG(format_procedure_qualified(call.fn_oid));
  return Error(ERRCODE_INSUFFICIENT_PRIVILEGE,
               fmt::format("function {} cannot safely run as {}", name, role_name(level.role)),
               fmt::format("It belongs to {}, and the query does not name it. It is called {}.",
                           role_name(function->proowner),
                           is_cast ? "as a cast to json" : "with constants, as an index can do"),
               fmt::format("Have it run as its owner: ALTER FUNCTION {} SECURITY DEFINER SET search_path = "
                           "public, pg_temp",
                           name));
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

void set_chosen_functions(std::shared_ptr<const std::set<Oid>> chosen) {
  Assert(is_confined());
  levels.back().chosen = std::move(chosen);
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
  const Function row(function);
  if (!row || function < FirstNormalObjectId || row.is_in_c()) return false;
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
  auto refusal = admit_function(call, level.role, host);
  if (!refusal) prepare_for_users_code(level);
  if (!refusal) refusal = withhold_privileges(call, level);
  if (refusal) {
    if (!level.functions.empty()) level.refusal = refusal;
    throw Error(*refusal);
  }
  const bool is_trusted = PG(has_privs_of_role(caller, level.role));
  if (level.functions.empty() && level.leftovers) level.leftovers->hide_cursors();
  if (!is_trusted) drop_notices();
  level.functions.push_back(call.fn_oid);
}

void leave_function(const FmgrInfo& call, bool failed) {
  if (!failed) note_return(call);
  if (levels.empty() || levels.back().functions.empty()) return;
  Level& level = levels.back();
  level.functions.pop_back();
  if (level.switched_at == level.functions.size()) {
    level.switched_at.reset();
    switch_user(level.role);
  }
  if (!level.functions.empty()) return;
  if (level.leftovers) level.leftovers->reveal_cursors();
  send_notices_again();
  if (const auto refusal = std::exchange(level.refusal, std::nullopt); refusal && !failed)
    throw Error(*refusal);
}

}  // namespace pg_trickle::pg
