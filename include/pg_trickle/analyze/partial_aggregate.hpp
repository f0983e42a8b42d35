// An aggregate with a combine function, run in steps, so that its state can be stored between them.
#pragma once

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::analyze {

struct AggregateSignature {
  Oid function;
  std::vector<Oid> arguments;  // their actual types
  Oid collation;
};

// Whether the states of parts of a group can be stored, and combine into that of the whole.
bool can_combine(const AggregateSignature& aggregate);

// It lives in the memory context in which it was made, and needs no destructor. Support functions are called
// as the executor calls them, so they are confined like any other. `caller` is the executor's node that they
// will ask for the memory in which states live.
class PartialAggregate {
 public:
  struct State {
    NullableDatum datum{0, true};
    bool started = false;  // so a NULL is a value that the transition function gave
  };

  // Refuses a signature that the current role could not call.
  explicit PartialAggregate(const AggregateSignature& aggregate);

  [[nodiscard]] Oid function() const { return function_; }
  [[nodiscard]] Oid result_type() const { return result_type_; }

  // Rows are added to this, and stored states to a State that has not started.
  State start(Node* caller) const;
  void add_row(Node* caller, State& state, std::span<const NullableDatum> arguments);
  void add_stored(Node* caller, State& state, Datum stored);
  // A value of the type aggregate_state. Nothing for a state that has not started.
  pg::Value store(Node* caller, const State& state);

  // These two need no caller. Their arguments are stored states.
  pg::Value combine(pg::Value first, pg::Value second);
  pg::Value result(pg::Value stored);
  // If not, each part of a group would count the initial condition again.
  bool has_neutral_start();

 private:
  NullableDatum call(FmgrInfo& function, Node* caller, NullableDatum first,
                     std::span<const NullableDatum> rest) const;
  void replace(Node* caller, State& state, NullableDatum next) const;
  void add_part(Node* caller, State& state, NullableDatum part);
  NullableDatum load(Node* caller, Datum stored);

  Oid function_;
  Oid collation_;
  Oid result_type_;
  int16 length_ = 0;  // of the state's type
  bool by_value_ = false;
  NullableDatum initial_{0, true};
  int extra_arguments_ = 0;  // of the final function
  FmgrInfo transition_{}, combine_{}, serialize_{}, deserialize_{}, final_{};
  std::array<char, 16> format_{};  // begins each stored state
};

}  // namespace pg_trickle::analyze
