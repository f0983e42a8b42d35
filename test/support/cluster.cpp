#include "support/cluster.hpp"

#include <fmt/format.h>

#include <fstream>
#include <sstream>

#include "support/checks.hpp"
#include "support/process.hpp"

namespace pg_trickle::test {
namespace {

constexpr int kSharedPort = 5432;

}  // namespace

Cluster::Cluster(std::string data_directory, int port)
    : data_directory_(std::move(data_directory)), port_(port) {}

Cluster::~Cluster() {
  if (port_ == kSharedPort) return;
  Process(fmt::format("pg_ctl stop --mode=immediate --pgdata={0}; rm -rf {0}", data_directory_)).wait();
}

Cluster& Cluster::shared() {
  static Cluster cluster(scratch_directory() + "/main", kSharedPort);
  return cluster;
}

std::unique_ptr<Cluster> Cluster::allocate() {
  static int last_port = kSharedPort;
  const int port = ++last_port;
  return std::unique_ptr<Cluster>(new Cluster(fmt::format("{}/cluster{}", scratch_directory(), port), port));
}

std::unique_ptr<Cluster> Cluster::create(const Settings& settings) {
  auto cluster = allocate();
  shell(fmt::format("'{}/scripts/init-cluster.sh' {} {}", PG_TRICKLE_SOURCE_DIR, cluster->data_directory_,
                    cluster->port_));
  cluster->configure(settings);
  cluster->start();
  return cluster;
}

std::unique_ptr<Cluster> Cluster::create_standby() const {
  auto standby = allocate();
  shell(
      fmt::format("pg_basebackup --dbname='{}' --pgdata={} --write-recovery-conf --checkpoint=fast --no-sync",
                  conninfo(), standby->data_directory_));
  standby->configure({{"port", std::to_string(standby->port_)}});
  standby->start();
  return standby;
}

void Cluster::pg_ctl(const std::string& arguments) const {
  shell(fmt::format("pg_ctl --pgdata={0} --log={0}/server.log {1} || {{ tail {0}/server.log; false; }}",
                    data_directory_, arguments));
}

void Cluster::start() const { pg_ctl("start"); }
void Cluster::stop() const { pg_ctl("stop --mode=fast"); }
void Cluster::crash() const { pg_ctl("stop --mode=immediate"); }
void Cluster::restart() const { pg_ctl("restart --mode=fast"); }
void Cluster::promote() const { pg_ctl("promote"); }

void Cluster::configure(const Settings& settings) const {
  std::ofstream file(data_directory_ + "/postgresql.conf", std::ios::app);
  for (const auto& [name, value] : settings) file << name << " = " << literal(value) << '\n';
}

void Cluster::alter_system(const std::string& action) const {
  Session session = connect();
  const std::string loaded = session.value("SELECT pg_conf_load_time()");
  session.run("ALTER SYSTEM " + action);
  session.run("SELECT pg_reload_conf()");
  wait_until(session, fmt::format("SELECT pg_conf_load_time() > '{}'", loaded));
}

void Cluster::set(const std::string& name, const std::string& value) const {
  alter_system(fmt::format("SET {} = {}", name, literal(value)));
}

void Cluster::reset_settings() const { alter_system("RESET ALL"); }

Session Cluster::connect(const std::string& database, const std::string& user) const {
  // The timeout turns a hang into a failure.
  return Session(conninfo(database, user) + " options=-cstatement_timeout=120s");
}

std::string Cluster::conninfo(const std::string& database, const std::string& user) const {
  return fmt::format("host={} port={} dbname={} user={}", scratch_directory(), port_, database, user);
}

std::string Cluster::log() const {
  std::ostringstream text;
  text << std::ifstream(data_directory_ + "/server.log").rdbuf();
  return text.str();
}

}  // namespace pg_trickle::test
