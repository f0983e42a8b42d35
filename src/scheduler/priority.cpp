#include "pg_trickle/scheduler/priority.hpp"

#ifdef __linux__

#include <fcntl.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <string>

namespace pg_trickle::scheduler {
namespace {

constexpr int kNicest = 19;
// From Linux 6.12 on, a task that wakes takes the core at once from one with a longer slice.
constexpr uint64_t kLongestSliceNanoseconds = 100'000'000;

// As in sched_setattr(2), which older C libraries lack.
struct SchedulingAttributes {
  uint32_t size = sizeof(SchedulingAttributes);
  uint32_t policy = 0;
  uint64_t flags = 0;
  int32_t nice = 0;
  uint32_t real_time_priority = 0;
  uint64_t slice = 0;
  uint64_t deadline = 0;
  uint64_t period = 0;
};

bool may_return_to(int nice) {
  rlimit limit{};
  return getrlimit(RLIMIT_NICE, &limit) == 0 && limit.rlim_cur >= static_cast<rlim_t>(kNicest + 1 - nice);
}

// A kernel that groups tasks by session heeds only the session's value. It takes ten changes a second.
bool set_session_nice(pid_t process, int nice) {
  const int file = open(("/proc/" + std::to_string(process) + "/autogroup").c_str(), O_WRONLY | O_CLOEXEC);
  if (file < 0) return true;
  const std::string text = std::to_string(nice);
  const bool too_soon = write(file, text.data(), text.size()) < 0 && errno == EAGAIN;
  close(file);
  return !too_soon;
}

}  // namespace

bool set_priority(pid_t process, Priority priority) {
  const bool background = priority == Priority::Background;
  if (!set_session_nice(process, background ? kNicest : 0)) return false;
  const int usual = getpriority(PRIO_PROCESS, 0);
  const SchedulingAttributes attributes{.policy = static_cast<uint32_t>(sched_getscheduler(0)),
                                        .nice = background && may_return_to(usual) ? kNicest : usual,
                                        .slice = background ? kLongestSliceNanoseconds : 0};
  syscall(SYS_sched_setattr, process, &attributes, 0);
  return true;
}

}  // namespace pg_trickle::scheduler

#else

// Elsewhere a process that has lowered its priority cannot raise it again.
bool pg_trickle::scheduler::set_priority(pid_t /*process*/, Priority /*priority*/) { return true; }

#endif
