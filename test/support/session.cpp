#include "support/session.hpp"

#include <fmt/format.h>

#include <optional>
#include <utility>

namespace pg_trickle::test {
namespace {

using Result = std::unique_ptr<PGresult, void (*)(PGresult*)>;

constexpr const char* kConnectionFailure = "08006";

Rows rows_of(const PGresult* result) {
  Rows rows(PQntuples(result));
  for (int row = 0; row < PQntuples(result); ++row) {
    for (int field = 0; field < PQnfields(result); ++field) {
      rows[row] += field == 0 ? "" : "|";
      rows[row] += PQgetvalue(result, row, field);
    }
  }
  return rows;
}

SqlError error_of(const PGresult* result, const std::string& statement) {
  const char* sqlstate = PQresultErrorField(result, PG_DIAG_SQLSTATE);
  return {sqlstate != nullptr ? sqlstate : kConnectionFailure, PQresultErrorMessage(result), statement};
}

void append_notice(void* notices, const char* message) { *static_cast<std::string*>(notices) += message; }

}  // namespace

Session::Session(const std::string& conninfo) : connection_(PQconnectdb(conninfo.c_str()), PQfinish) {
  if (PQstatus(connection_.get()) != CONNECTION_OK) {
    throw SqlError(kConnectionFailure, PQerrorMessage(connection_.get()), conninfo);
  }
  PQsetNoticeProcessor(connection_.get(), append_notice, notices_.get());
}

Rows Session::run(const std::string& sql) {
  send(sql);
  return finish();
}

std::string Session::value(const std::string& sql) {
  const Rows rows = run(sql);
  if (rows.size() != 1) {
    throw std::runtime_error(fmt::format("{} rows instead of one from: {}", rows.size(), sql));
  }
  return rows.front();
}

std::int64_t Session::number(const std::string& sql) { return std::stoll(value(sql)); }

bool Session::is_true(const std::string& sql) { return value(sql) == "t"; }

void Session::send(const std::string& sql) {
  statement_ = sql;
  if (PQsendQuery(connection_.get(), sql.c_str()) == 0) {
    throw SqlError(kConnectionFailure, PQerrorMessage(connection_.get()), sql);
  }
}

Rows Session::finish() {
  Rows rows;
  std::optional<SqlError> error;
  while (const Result result{PQgetResult(connection_.get()), PQclear}) {
    if (PQresultStatus(result.get()) == PGRES_FATAL_ERROR && !error)
      error = error_of(result.get(), statement_);
    rows = rows_of(result.get());
  }
  if (error) throw SqlError(*error);
  return rows;
}

bool Session::is_busy() { return PQconsumeInput(connection_.get()) != 0 && PQisBusy(connection_.get()) != 0; }

void Session::copy_in(const std::string& copy_statement, const std::string& data) {
  statement_ = copy_statement;
  const Result start(PQexec(connection_.get(), copy_statement.c_str()), PQclear);
  if (PQresultStatus(start.get()) != PGRES_COPY_IN) throw error_of(start.get(), statement_);
  PQputCopyData(connection_.get(), data.data(), static_cast<int>(data.size()));
  PQputCopyEnd(connection_.get(), nullptr);
  finish();
}

std::string Session::take_notices() { return std::exchange(*notices_, {}); }

std::string literal(const std::string& text) {
  std::string quoted = "'";
  for (const char character : text) quoted.append(character == '\'' ? 2 : 1, character);
  return quoted + "'";
}

}  // namespace pg_trickle::test
