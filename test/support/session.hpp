// One client connection.
#pragma once

#include <libpq-fe.h>

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace pg_trickle::test {

struct SqlError : std::runtime_error {
  SqlError(const std::string& state, const std::string& report, const std::string& statement)
      : runtime_error(state + " " + report + "in: " + statement), sqlstate(state), text(report) {}
  std::string sqlstate;
  std::string text;  // The message, detail, hint and context, as psql shows them.
};

// Each row is its fields joined by '|', with NULL as an empty field, like psql -At.
using Rows = std::vector<std::string>;

class Session {
 public:
  explicit Session(const std::string& conninfo);

  // Runs one or more statements and returns the last one's rows. Throws SqlError.
  Rows run(const std::string& sql);
  // These three throw unless there is exactly one row.
  std::string value(const std::string& sql);
  std::int64_t number(const std::string& sql);
  bool is_true(const std::string& sql);

  // run() in two halves, for statements that block.
  void send(const std::string& sql);
  Rows finish();
  bool is_busy();

  void copy_in(const std::string& copy_statement, const std::string& data);

  // The notices and warnings received since the last call.
  std::string take_notices();
  [[nodiscard]] int pid() const { return PQbackendPID(connection_.get()); }

 private:
  // On the heap, because libpq keeps its address while the session moves.
  std::unique_ptr<std::string> notices_ = std::make_unique<std::string>();
  std::unique_ptr<PGconn, void (*)(PGconn*)> connection_;
  std::string statement_;
};

// `text` as an SQL string constant.
std::string literal(const std::string& text);

}  // namespace pg_trickle::test
