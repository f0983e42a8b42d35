#include "pg_trickle/policy/releases.hpp"

#include <gtest/gtest.h>

namespace pg_trickle::policy {
namespace {

TEST(Releases, ThoseWhoseTriggersMisfireAreRefused) {
  EXPECT_EQ(required_release(150007), "15.8");
  EXPECT_EQ(required_release(160000), "16.4");
  EXPECT_EQ(required_release(160003), "16.4");
  for (const int usable : {150008, 150020, 160004, 170000, 180000})
    EXPECT_FALSE(required_release(usable)) << usable;
}

TEST(Releases, TheOldestUsableOnesGuardTheSessionUser) {
  for (const int old : {150008, 160004}) EXPECT_TRUE(guards_session_user(old)) << old;
  for (const int later : {150009, 160005, 170000}) EXPECT_FALSE(guards_session_user(later)) << later;
}

}  // namespace
}  // namespace pg_trickle::policy
