#include "pg_trickle/scheduler/priority.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <thread>

namespace pg_trickle::scheduler {
namespace {

// Stands in for a worker: a child that leads its own session.
class WorkerPriority : public testing::Test {
 protected:
  void SetUp() override {
    child_ = fork();
    ASSERT_GE(child_, 0);
    if (child_ == 0) {
      setsid();
      for (;;) pause();
    }
    while (getsid(child_) != child_) std::this_thread::yield();
    getrlimit(RLIMIT_NICE, &usual_limit_);
  }

  void TearDown() override {
    setrlimit(RLIMIT_NICE, &usual_limit_);
    if (child_ > 0 && kill(child_, SIGKILL) == 0) waitpid(child_, nullptr, 0);
  }

  void set(Priority priority) const {
    while (!set_priority(child_, priority)) std::this_thread::yield();
  }

  [[nodiscard]] int nice() const { return getpriority(PRIO_PROCESS, child_); }

  [[nodiscard]] std::string session() const {
    std::string line;
    std::getline(std::ifstream("/proc/" + std::to_string(child_) + "/autogroup"), line);
    return line;
  }

  [[nodiscard]] bool limit_nice(rlim_t allowed) const {
    const rlimit limit{allowed, std::max(allowed, usual_limit_.rlim_max)};
    return setrlimit(RLIMIT_NICE, &limit) == 0 && prlimit(child_, RLIMIT_NICE, &limit, nullptr) == 0;
  }

 private:
  pid_t child_ = 0;
  rlimit usual_limit_{};
};

TEST_F(WorkerPriority, TheSessionGoesToTheBackgroundAndComesBack) {
  if (session().empty()) GTEST_SKIP() << "this kernel does not group tasks by session";
  set(Priority::Background);
  EXPECT_THAT(session(), testing::EndsWith("nice 19"));
  set(Priority::Normal);
  EXPECT_THAT(session(), testing::EndsWith("nice 0"));
}

TEST_F(WorkerPriority, TheProcessIsNotLoweredWhereItCouldNotComeBack) {
  ASSERT_TRUE(limit_nice(0));
  const int usual = nice();
  set(Priority::Background);
  EXPECT_EQ(nice(), usual);
}

TEST_F(WorkerPriority, TheProcessIsLoweredWhereItCan) {
  const int usual = nice();
  if (!limit_nice(20 - usual)) GTEST_SKIP() << "this user may not raise RLIMIT_NICE";
  set(Priority::Background);
  EXPECT_EQ(nice(), 19);
  set(Priority::Normal);
  EXPECT_EQ(nice(), usual);
}

}  // namespace
}  // namespace pg_trickle::scheduler
