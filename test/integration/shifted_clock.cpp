// Preloaded into a server, moves its clock ahead by an hour for each byte of the file $SHIFTED_CLOCK.
// libfaketime misses the workers of PostgreSQL 15, which are forked inside a signal handler.
#include <sys/stat.h>
#include <sys/time.h>

#include <cstdlib>
#include <ctime>

extern "C" int gettimeofday(timeval* result, void* /*zone*/) noexcept {
  constexpr time_t kSecondsPerHour = 3600;
  constexpr long kNanosecondsPerMicrosecond = 1000;
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  struct stat shift {};
  if (const char* file = std::getenv("SHIFTED_CLOCK")) stat(file, &shift);
  *result = {now.tv_sec + shift.st_size * kSecondsPerHour, now.tv_nsec / kNanosecondsPerMicrosecond};
  return 0;
}
