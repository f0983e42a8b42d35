// A read runs the owner's query in the reader's session, which must learn nothing by it but the table's rows.
#pragma once

#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::immediate {

// Keeps notices and logged plans from the client.
class AsOwnerUnheard {
 public:
  explicit AsOwnerUnheard(const catalog::Definition& definition) : owner_(definition) {
    settings_.set("client_min_messages", "error");
  }

 private:
  refresh::AsOwner owner_;
  pg::LocalSettings settings_;
};

// An error that `body` raises reaches any role but the owner with its SQLSTATE alone.
void hiding_errors(Oid table, const std::function<void()>& body);

}  // namespace pg_trickle::immediate
