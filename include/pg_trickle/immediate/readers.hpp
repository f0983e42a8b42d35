// Which reads are brought up to date, and which get the stored rows.
#pragma once

#include "pg_trickle/catalog/definition.hpp"

namespace pg_trickle::immediate {

bool is_immediate(Oid table);
catalog::Definition definition_being_read(Oid table);
// True in a refresh, which must see what capture sees, and for whoever copies the table or checks a key on
// it.
bool reads_stored_rows(Oid table);

// While it lasts, statements read that table's stored rows.
class StoredRowsOf : pg::Scope {
 public:
  explicit StoredRowsOf(Oid table);
  ~StoredRowsOf();

 private:
  Oid outer_;
};

// Runs a utility statement, noting whether it is one of those. It raises errors the server's way.
void around_utility(const Node* statement, void (*run)(void*), void* argument);

}  // namespace pg_trickle::immediate
