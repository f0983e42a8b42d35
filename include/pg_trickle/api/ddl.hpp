// Keeps stream tables right through users' DDL.
#pragma once

namespace pg_trickle::api {

void watch_ddl();

}  // namespace pg_trickle::api
