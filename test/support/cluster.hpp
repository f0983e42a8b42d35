// Throwaway clusters, all inside the scratch directory of scripts/with-cluster.sh.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "support/session.hpp"

namespace pg_trickle::test {

// Server settings by name, with unquoted values.
using Settings = std::map<std::string, std::string>;

class Cluster {
 public:
  // The cluster that most tests share. Do not stop it.
  static Cluster& shared();
  // A running cluster of the test's own, removed with the object. Takes about a second.
  static std::unique_ptr<Cluster> create(const Settings& settings = {});
  // A running hot standby of this cluster.
  [[nodiscard]] std::unique_ptr<Cluster> create_standby() const;

  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  ~Cluster();

  void start() const;
  void stop() const;
  // Stops without a checkpoint, so that the next start() runs crash recovery.
  void crash() const;
  void restart() const;
  void promote() const;

  // Writes settings to postgresql.conf, for the next start.
  void configure(const Settings& settings) const;
  // ALTER SYSTEM and a reload. Returns once new sessions see it.
  void set(const std::string& name, const std::string& value) const;
  void reset_settings() const;

  [[nodiscard]] Session connect(const std::string& database = "postgres",
                                const std::string& user = "postgres") const;
  [[nodiscard]] std::string conninfo(const std::string& database = "postgres",
                                     const std::string& user = "postgres") const;
  [[nodiscard]] const std::string& data_directory() const { return data_directory_; }
  [[nodiscard]] int port() const { return port_; }
  [[nodiscard]] std::string log() const;

 private:
  Cluster(std::string data_directory, int port);
  static std::unique_ptr<Cluster> allocate();
  void pg_ctl(const std::string& arguments) const;
  void alter_system(const std::string& action) const;

  std::string data_directory_;
  int port_;
};

}  // namespace pg_trickle::test
