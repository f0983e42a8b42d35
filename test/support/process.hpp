// Other programs, and the environment that scripts/with-cluster.sh sets up.
#pragma once

#include <cstdio>
#include <memory>
#include <string>

namespace pg_trickle::test {

// A shell command running beside the test. The destructor waits for it.
class Process {
 public:
  struct Outcome {
    int exit_code;
    std::string output;  // Standard output and error together.
  };

  explicit Process(const std::string& command);
  Outcome wait();

 private:
  std::unique_ptr<FILE, int (*)(FILE*)> pipe_;
};

// Runs a shell command and returns its output. Throws if it fails.
std::string shell(const std::string& command);

// A directory that the server can read and write, removed after the run.
std::string scratch_directory();
// The value of an environment variable, for tests whose length or seed can be chosen.
long environment_number(const char* name, long otherwise);

}  // namespace pg_trickle::test
