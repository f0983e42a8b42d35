// A named piece of the server's main shared memory.
#pragma once

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::pg {

// Call while preloading. `Area` has a static kName, a static size() and a static attach(void*, bool fresh).
template <class Area>
void reserve_shared_memory() {
  static shmem_request_hook_type next_request = shmem_request_hook;
  static shmem_startup_hook_type next_startup = shmem_startup_hook;
  shmem_request_hook = [] {
    if (next_request != nullptr) next_request();
    RequestAddinShmemSpace(Area::size());
  };
  shmem_startup_hook = [] {
    if (next_startup != nullptr) next_startup();
    bool found = false;
    LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
    void* memory = ShmemInitStruct(Area::kName, Area::size(), &found);
    Area::attach(memory, !found);
    LWLockRelease(AddinShmemInitLock);
  };
}

}  // namespace pg_trickle::pg
