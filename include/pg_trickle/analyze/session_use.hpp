// What a query's rows take from the session that runs it: its settings, its role, and its rights.
//
// A label of IMMUTABLE is not believed, since wrapping current_setting() in one is a common trick. So the
// bodies of functions are read, at any depth.
#pragma once

#include "pg_trickle/analyze/body_words.hpp"
#include "pg_trickle/analyze/settings_used.hpp"
#include "pg_trickle/pg/functions.hpp"

namespace pg_trickle::analyze {

class SessionUse {
 public:
  // Bodies are parsed as `owner`, under the present search path.
  explicit SessionUse(Oid owner) : owner_(owner) {}
  SessionUse(const SessionUse&) = delete;
  SessionUse& operator=(const SessionUse&) = delete;
  virtual ~SessionUse() = default;

  void visit(Node* tree);

 protected:
  // To be thrown where the query depends on the session in a way that cannot be named. `why` begins with a
  // verb.
  [[nodiscard]] virtual pg::Error refusal(const std::string& why) const = 0;
  virtual void on_setting(const std::string& name, const std::string& use) = 0;
  virtual void on_call(Oid function) = 0;
  // One that the query itself names.
  virtual void on_relation(Oid /*relid*/) {}
  // A function's body is resolved under the caller's search path.
  virtual void on_names_in_text() {}

  [[noreturn]] void refuse(const std::string& why) const;
  // The functions whose bodies are being visited, outermost first.
  [[nodiscard]] const std::vector<Oid>& open_functions() const { return open_; }

 private:
  void require_fixed(const SettingNames& names, const std::string& use);
  void visit_relation(Oid relid);
  void visit_query(Query* query);
  bool enter(Node* node);
  void visit_domain(Oid type);
  void visit_keyword(SQLValueFunctionOp keyword);
  [[nodiscard]] std::vector<Oid> types_of(const std::vector<Node*>& values) const;
  void visit_call(Call call, FuncExpr* written, bool is_support = false);
  void visit_body(const pg::Function& function, const Call& call, FuncExpr* written,
                  const std::string& source);
  void visit_literals(Query* body, const BodyWords& text);
  void visit_literal(const std::string& literal, Oid type);
  Query* parse_body(const pg::Function& function, FuncExpr* call) const;
  void visit_words(const BodyWords& body, std::vector<Oid> types);

  Oid owner_;
  std::set<std::pair<Oid, SettingNames>> domains_;
  std::set<std::tuple<Oid, std::vector<Oid>, SettingNames>> calls_;
  std::vector<Oid> open_;
  SettingNames fixed_;  // by the SET clauses of those
  std::vector<Query*> levels_;
  std::vector<Oid> record_fields_{RECORDOID};  // of the function in FROM that comes next
};

}  // namespace pg_trickle::analyze
