#include "support/process.hpp"

#include <fmt/format.h>
#include <sys/wait.h>

#include <cstdlib>
#include <stdexcept>
#include <string_view>

namespace pg_trickle::test {

Process::Process(const std::string& command)
    : pipe_(popen(fmt::format("exec 2>&1; {}", command).c_str(), "re"), pclose) {
  if (!pipe_) throw std::runtime_error("could not start: " + command);
}

Process::Outcome Process::wait() {
  std::string output;
  for (int byte = 0; (byte = std::fgetc(pipe_.get())) != EOF;) output += static_cast<char>(byte);
  const int status = pclose(pipe_.release());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, output};
}

std::string shell(const std::string& command) {
  const auto [exit_code, output] = Process(command).wait();
  if (exit_code != 0)
    throw std::runtime_error(fmt::format("{} exited with {}:\n{}", command, exit_code, output));
  return output;
}

std::string scratch_directory() {
  // Tests drop databases and crash servers, so they refuse any cluster that was not made for them.
  const char* host = std::getenv("PGHOST");
  if (host == nullptr || !std::string_view(host).starts_with("/tmp/pg_trickle.")) {
    throw std::runtime_error("run the server tests through scripts/with-cluster.sh");
  }
  return host;
}

long environment_number(const char* name, long otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stol(text) : otherwise;
}

}  // namespace pg_trickle::test
