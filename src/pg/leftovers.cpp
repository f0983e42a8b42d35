#include "pg_trickle/pg/leftovers.hpp"

#include "pg_trickle/pg/compat.hpp"

#include "pg_trickle/pg/scope.hpp"

extern "C" {
#include <common/pg_prng.h>
}

namespace pg_trickle::pg {
namespace {

// Listing locks holds up every other process for a moment, so one that has never asked for any is spared it.
bool uses_advisory_locks = false;

// Each has a memory context under its name. Before 15.9 and 16.5, pg_cursor() crashes while one is planned.
std::set<std::string> open_cursors() {
  static MemoryContext portals = [] {
    MemoryContext found = TopMemoryContext->firstchild;
    while (std::string_view(found->name) != "TopPortalContext") found = found->nextchild;
    return found;
  }();
  std::set<std::string> names;
  for (MemoryContext each = portals->firstchild; each != nullptr; each = each->nextchild) {
    Portal cursor = each->ident != nullptr ? PG(GetPortalByName(each->ident)) : nullptr;
    if (cursor != nullptr && cursor->visible) names.insert(cursor->name);
  }
  return names;
}

std::vector<LockInstanceData> advisory_locks() {
  std::vector<LockInstanceData> own;
  if (!uses_advisory_locks) return own;
  const LockData* all = PG(GetLockStatusData());
  std::copy_if(all->locks, all->locks + all->nelements, std::back_inserter(own), [](const auto& lock) {
    return lock.pid == MyProcPid && lock.locktag.locktag_type == LOCKTAG_ADVISORY;
  });
  return own;
}

// Raises errors the server's way. A null `holder` stands for the session.
void release_every_hold(const LOCKTAG& tag, LOCKMODE mode, ResourceOwner holder) {
  ResourceOwner current = CurrentResourceOwner;
  if (holder != nullptr) CurrentResourceOwner = holder;
  while (compat::lock_held(tag, mode) && LockRelease(&tag, mode, holder == nullptr)) {
  }
  CurrentResourceOwner = current;
}

}  // namespace

Leftovers::Leftovers(bool keeps_transaction_locks)
    : keeps_transaction_locks_(keeps_transaction_locks), cursors_(open_cursors()), locks_(advisory_locks()) {}

[[gnu::hot]] bool Leftovers::note_lookup(Oid function) {
  const bool locks = is_advisory(function);
  uses_advisory_locks = uses_advisory_locks || locks;
  return locks || function == F_SETSEED || function == F_CURSOR_TO_XML;
}

bool Leftovers::note_use(Oid function) {
  if (function == F_SETSEED) sets_seed_ = true;
  if (function == F_CURSOR_TO_XML) return !cursors_.empty();
  return is_advisory(function) && !locks_.empty() &&
         std::string_view(PG(get_func_name(function))).starts_with("pg_advisory_unlock");
}

// The server lets nothing touch a cursor that is running.
void Leftovers::hide_cursors() {
  for (const std::string& name : cursors_) {
    Portal cursor = PG(GetPortalByName(name.c_str()));
    if (cursor == nullptr || cursor->status != PORTAL_READY) continue;
    hidden_.push_back(cursor);
    cursor->status = PORTAL_ACTIVE;
    cursor->visible = false;
  }
}

void Leftovers::reveal_cursors() noexcept {
  for (Portal cursor : hidden_) {
    cursor->status = PORTAL_READY;
    cursor->visible = true;
  }
  hidden_.clear();
}

void Leftovers::discard() const {
  for (const std::string& name : open_cursors()) {
    if (!cursors_.contains(name)) PG(PortalDrop(GetPortalByName(name.c_str()), false));
  }
  release_locks(!keeps_transaction_locks_);
  reseed();
}

void Leftovers::discard_at_abort() && {
  static std::optional<Leftovers> waiting;
  static const auto release = [] {
    if (const auto leftovers = std::exchange(waiting, std::nullopt))
      entry([&] {
        leftovers->release_locks(false);
        leftovers->reseed();
      });
  };
  static bool registered = false;
  if (!std::exchange(registered, true)) {
    RegisterXactCallback([](XactEvent, void*) { release(); }, nullptr);
    RegisterSubXactCallback([](SubXactEvent, SubTransactionId, SubTransactionId, void*) { release(); },
                            nullptr);
  }
  waiting = std::move(*this);
}

void Leftovers::reseed() const {
  if (sets_seed_) PG(DirectFunctionCall1(setseed, Float8GetDatum(pg_prng_double(&pg_global_prng_state))));
}

void Leftovers::release_locks(bool of_transaction) const {
  // The server warns of each holder that is tried in vain.
  const int level = std::exchange(log_min_messages, ERROR);
  const int client_level = std::exchange(client_min_messages, ERROR);
  for (const LockInstanceData& lock : advisory_locks()) {
    const auto before = std::ranges::find_if(locks_, [&](const auto& old) {
      return std::memcmp(&old.locktag, &lock.locktag, sizeof(LOCKTAG)) == 0;
    });
    const LOCKMASK gained = lock.holdMask & ~(before != locks_.end() ? before->holdMask : 0);
    for (const LOCKMODE mode : {ShareLock, ExclusiveLock}) {
      if ((gained & LOCKBIT_ON(mode)) == 0) continue;
      PG(release_every_hold(lock.locktag, mode, nullptr));
      if (!of_transaction) continue;
      PG(release_every_hold(lock.locktag, mode, CurrentResourceOwner));
      PG(release_every_hold(lock.locktag, mode, CurTransactionResourceOwner));
    }
  }
  log_min_messages = level;
  client_min_messages = client_level;
}

}  // namespace pg_trickle::pg
