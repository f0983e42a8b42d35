// Assertions about a server, for use in EXPECT_TRUE, and waits that throw when they time out.
#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <functional>
#include <string>

#include "support/session.hpp"

namespace pg_trickle::test {

using testing::AssertionResult;

constexpr std::chrono::seconds kPatience{30};

// Polls until `condition` holds. An SqlError counts as "not yet".
AssertionResult eventually(const std::function<AssertionResult()>& condition,
                           std::chrono::seconds patience = kPatience);
// Polls until `sql` returns one true value.
void wait_until(Session& session, const std::string& sql, std::chrono::seconds patience = kPatience);
void wait_until_blocked(Session& observer, const Session& blocked);

// `table` and `query` hold the same bag of rows on one snapshot, compared by their text images.
AssertionResult equals_query(Session& session, const std::string& table, const std::string& query);
// The `action` of the newest entry in the table's history.
std::string last_action(Session& session, const std::string& table);

// `sql` fails with a SQLSTATE that starts with `sqlstate`, and the error's text contains `fragment`.
// An empty `sqlstate` stands for any but an internal error or a lost connection.
AssertionResult fails(Session& session, const std::string& sql, const std::string& sqlstate,
                      const std::string& fragment = {});
// The same for a statement already sent.
AssertionResult finish_fails(Session& session, const std::string& sqlstate, const std::string& fragment = {});

}  // namespace pg_trickle::test
