// A read runs the owner's query in the reader's session, which must learn nothing by it but the table's rows.
#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"

namespace pg_trickle::immediate {

bool quotes_no_rows(const pg::Error& error) {
  // A user's function can raise any SQLSTATE, with any text. Our own errors name only objects.
  const std::string_view raised_in = error.data()->filename != nullptr ? error.data()->filename : "";
  return raised_in == "pg_trickle" || (!pg::is_query_error(error) && !raised_in.starts_with("pl"));
}

void hiding_errors(Oid table, const std::function<void()>& body) {
  // Now, since the catalogs cannot be read after an error.
  const Oid owner = pg::relation_owner(table);
  if (PG(has_privs_of_role(GetUserId(), owner))) return body();
  const std::string name = pg::relation_name(table);
  try {
    body();
  } catch (const pg::Error& error) {
    if (quotes_no_rows(error)) {
      error.data()->context = nullptr;
      throw;
    }
    const pg::Error hidden(error.sqlstate(), "the query of stream table " + name + " failed",
                           "The cause is not shown, since it can quote rows that you may not read.",
                           "The table's owner is shown it, and it is in the server's log.");
    hidden.data()->detail_log = PG(MemoryContextStrdup(GetMemoryChunkContext(hidden.data()), error.what()));
    throw pg::Error(hidden);
  }
}

}  // namespace pg_trickle::immediate
