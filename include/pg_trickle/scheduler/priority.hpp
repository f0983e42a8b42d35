// Where cores are scarce, the kernel lets a refresh keep one for milliseconds, and transactions queue behind
// it. In the background it runs only in the gaps between them. With no gaps it would starve while holding
// locks and a snapshot, so only what can be undone is done. This needs no server.
#pragma once

#include <sys/types.h>

namespace pg_trickle::scheduler {

enum class Priority { Normal, Background };

// Of a process that leads its own session, as the server's all do. False if it must be tried again later.
bool set_priority(pid_t process, Priority priority);

}  // namespace pg_trickle::scheduler
