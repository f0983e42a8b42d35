// Writing to a ledger, which no SQL can.
#pragma once

#include <fmt/format.h>

#include <string>

namespace pg_trickle::test {

// Statements for one transaction that make the ledger a table while `sql` runs. In that, {0} is its name.
inline std::string on_ledger(const std::string& ledger, const std::string& sql) {
  const std::string name = "pgtrickle_store." + ledger;
  const auto make = [&](const char* kind) {
    return fmt::format(
        "UPDATE pg_class SET (relkind, relhasrules, relispopulated) = ({}) WHERE oid = '{}'::regclass", kind,
        name);
  };
  return fmt::format("ALTER MATERIALIZED VIEW {} SET TABLESPACE pg_default; {}; {}; {}", name,
                     make("'r', false, true"), fmt::format(fmt::runtime(sql), name),
                     make("'m', true, false"));
}

}  // namespace pg_trickle::test
