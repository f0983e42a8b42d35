// Watches users' functions while we run them for a role, under a Confinement (scope.hpp). Nothing that they
// raise, open or lock stays with the session, and each must pass function_safety.hpp as it is entered.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::pg {

// The server's settings that can change a result. A stream table keeps their values, and its search path.
inline constexpr std::array kPinnedSettings{"TimeZone",
                                            "timezone_abbreviations",
                                            "DateStyle",
                                            "IntervalStyle",
                                            "extra_float_digits",
                                            "bytea_output",
                                            "lc_monetary",
                                            "lc_numeric",
                                            "lc_time",
                                            "default_text_search_config",
                                            "xmlbinary",
                                            "xmloption",
                                            "array_nulls",
                                            "quote_all_identifiers"};

bool is_confined();
// Those that have been entered under the innermost Confinement and have not returned, outermost first.
std::span<const Oid> running_functions();

// Tells the innermost Confinement which functions its role has chosen to run. Others, of lesser roles, do not
// get its privileges.
void set_chosen_functions(std::shared_ptr<const std::set<Oid>> chosen);

// For the server's hooks. The first raises errors the server's way.
void before_function_lookup(Oid function);
// Whether the calls through this lookup must be reported to the next two.
bool must_watch(Oid function);
void enter_function(const FmgrInfo& call);
void leave_function(const FmgrInfo& call, bool failed);

}  // namespace pg_trickle::pg
