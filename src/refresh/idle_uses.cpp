#include "pg_trickle/refresh/idle_uses.hpp"

namespace pg_trickle::refresh {

struct IdleUses {
  ResourceOwner owner;
  List* relations;
  IdleUses* next;
};

namespace {

IdleUses* open_uses = nullptr;

template <class Test>
void unlist_uses(Test test) {
  for (IdleUses** link = &open_uses; *link != nullptr;) {
    IdleUses* uses = *link;
    if (!test(*uses)) {
      link = &uses->next;
      continue;
    }
    *link = uses->next;
    list_free(uses->relations);
    pfree(uses);
  }
}

// After an error it is the owner that closes them, and the statement's memory may go before or after that.
void on_owner_release(ResourceReleasePhase phase, bool /*commit*/, bool /*top*/, void* /*argument*/) {
  if (phase == RESOURCE_RELEASE_BEFORE_LOCKS)
    unlist_uses([](const IdleUses& uses) { return uses.owner == CurrentResourceOwner; });
}

}  // namespace

IdleUses* open_idly(const List* relations) {
  static bool registered = false;
  if (!registered) RegisterResourceReleaseCallback(on_owner_release, nullptr);
  registered = true;
  auto* uses = static_cast<IdleUses*>(MemoryContextAlloc(TopMemoryContext, sizeof(IdleUses)));
  *uses = {CurrentResourceOwner, NIL, std::exchange(open_uses, uses)};
  for (int i = 0; i < list_length(relations); ++i) {
    Relation relation = relation_open(list_nth_oid(relations, i), NoLock);
    MemoryContext previous = MemoryContextSwitchTo(TopMemoryContext);
    uses->relations = lappend(uses->relations, relation);
    MemoryContextSwitchTo(previous);
  }
  return uses;
}

void close_idle_uses(IdleUses* uses) {
  unlist_uses([&](const IdleUses& open) {
    for (int i = 0; &open == uses && i < list_length(open.relations); ++i)
      relation_close(static_cast<Relation>(list_nth(open.relations, i)), NoLock);
    return &open == uses;
  });
}

int count_idle_uses(Oid relation) {
  int count = 0;
  for (const IdleUses* uses = open_uses; uses != nullptr; uses = uses->next) {
    for (int i = 0; i < list_length(uses->relations); ++i)
      count += static_cast<Relation>(list_nth(uses->relations, i))->rd_id == relation ? 1 : 0;
  }
  return count;
}

}  // namespace pg_trickle::refresh
