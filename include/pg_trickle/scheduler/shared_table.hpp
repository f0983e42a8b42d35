// A hash table of stream tables, in shared memory that grows with their number. Needs the library preloaded.
#pragma once

#include "pg_trickle/pg/compat.hpp"
#include "pg_trickle/scheduler/shared.hpp"

namespace pg_trickle::scheduler {

// Creates the table if `handle` names none yet.
dshash_table* attach_shared_table(uint64 Shared::*handle, size_t entry_size);

// An Entry begins with its policy::TableKey, `key`. The callbacks run under a lock and must not raise.
template <class Entry, uint64 Shared::*Handle>
class SharedTable {
 public:
  // False if there is no such entry.
  static bool visit(policy::TableKey key, LWLockMode mode, const auto& visitor) {
    dshash_table* entries = table();
    auto* entry = static_cast<Entry*>(PG(dshash_find(entries, &key, mode == LW_EXCLUSIVE)));
    if (entry == nullptr) return false;
    visitor(*entry);
    dshash_release_lock(entries, entry);
    return true;
  }

  static void update_or_add(policy::TableKey key, const auto& change) {
    dshash_table* entries = table();
    bool found = false;
    auto* entry = static_cast<Entry*>(PG(dshash_find_or_insert(entries, &key, &found)));
    if (!found) std::construct_at(entry)->key = key;
    change(*entry);
    dshash_release_lock(entries, entry);
  }

  // Deletes the database's entries for which `keep` is false.
  static void scan(Oid database, const auto& keep) {
    dshash_seq_status status;
    dshash_seq_init(&status, table(), true);
    while (const auto* entry = static_cast<const Entry*>(PG(dshash_seq_next(&status)))) {
      if (entry->key.database == database && !keep(*entry)) PG(dshash_delete_current(&status));
    }
    dshash_seq_term(&status);
  }

 private:
  static dshash_table* table() {
    static dshash_table* const attached = attach_shared_table(Handle, sizeof(Entry));
    return attached;
  }
};

}  // namespace pg_trickle::scheduler
