// Chooses the engine, and adds shared memory to the TCP connections between the ranks of a host.

#include "thinwire/transport/engines.h"

#include <algorithm>
#include <map>
#include <stdexcept>

#include "core/require.h"
#include "core/text.h"
#include "thinwire/core/error.h"
#include "thinwire/transport/secret.h"
#include "transport/launchers.h"
#include "transport/mpi/engine.h"
#include "transport/shared_memory.h"
#include "transport/tcp/mesh.h"
#include "transport/warning.h"

namespace thinwire {
namespace {

// Between the ranks of one host, a chunk costs two system calls whatever its size. So chunks are as
// large as they can be while the windows for all peers still fit in the CPU cache.
std::size_t chunk_bytes_inside_host(int size) {
  return std::clamp<std::size_t>((std::size_t{1} << 20) / size, kUsualChunkBytes, 512 << 10);
}

// What a rank tells the other ranks about itself while the job forms.
struct RankInfo {
  static RankInfo parse(std::string_view text) {
    auto lines = split(text, '\n');
    lines.resize(3);
    return {std::string(lines[0]), std::string(lines[1]), std::string(lines[2])};
  }
  std::string text() const { return cat(engine, "\n", host, "\n", arena); }

  std::string engine;
  std::string host;   // Its `host_id()`.
  std::string arena;  // The address of its shared memory, or empty.
};

}  // namespace

Endpoint connect_tcp(const Rendezvous& rendezvous, Duration timeout) {
  const bool use_shared_memory = rendezvous.engine == "shm";
  std::shared_ptr<Arena> arena = use_shared_memory && rendezvous.size > 1 ? make_arena() : nullptr;
  const RankInfo own{rendezvous.engine, host_id(), arena ? address_of(*arena) : ""};
  Endpoint endpoint{.rank = rendezvous.rank,
                    .size = rendezvous.size,
                    .engine = own.engine,
                    .warn = print_warning};
  const auto rank_infos = tcp::connect_mesh(endpoint, rendezvous, own.text(), timeout);

  std::map<std::string, int> hosts;
  std::vector<std::string> arenas;
  for (int rank = 0; rank < endpoint.size; ++rank) {
    const RankInfo info = RankInfo::parse(rank_infos[rank]);
    if (info.engine != own.engine) {
      throw MismatchError(cat("ranks disagree: rank ", endpoint.rank, " has the engine ",
                              own.engine, ", but rank ", rank, " has ", printable(info.engine)));
    }
    endpoint.hosts.push_back(hosts.emplace(info.host, hosts.size()).first->second);
    arenas.push_back(info.host == own.host && rank != endpoint.rank ? info.arena : "");
  }
  if (!use_shared_memory) return endpoint;

  // All ranks must use one chunk size, so the size cannot depend on whether the mapping succeeds.
  if (hosts.size() == 1) endpoint.chunk_bytes = chunk_bytes_inside_host(endpoint.size);
  auto carrier = arena ? make_shared_memory_carrier(std::move(arena), arenas) : nullptr;
  if (!carrier) endpoint.engine = "tcp";
  offload(endpoint, std::move(carrier));
  return endpoint;
}

std::string default_engine() { return has_mpi() && mpi_launch_size() ? "mpi" : "shm"; }

Endpoint connect(std::string_view engine, Duration timeout, const std::function<void()>& poll,
                 const std::optional<std::string>& secret) {
  const bool encrypted = find_secret(secret).has_value();
  const std::string chosen(engine != "auto" ? engine : encrypted ? "shm" : default_engine());
  require(chosen != "mpi" || !encrypted,
          "MPI would carry the data unencrypted: with a secret, use 'auto'");
  if (chosen == "mpi") return connect_mpi(timeout, poll);
  require(chosen != "torch", "the engine 'torch' is for Python: use tw.init(engine=\"torch\")");
  if (chosen != "shm" && chosen != "tcp") {
    throw std::invalid_argument(unknown_name("engine", engine, {"auto", "shm", "tcp", "mpi"}));
  }
  Rendezvous rendezvous = Rendezvous::from_environment();
  rendezvous.engine = chosen;
  rendezvous.poll = poll;
  rendezvous.secret = secret;
  return connect_tcp(rendezvous, timeout);
}

}  // namespace thinwire
