#include "transport/launchers.h"

#include "thinwire/transport/engines.h"

#include <sys/stat.h>

#include <fstream>
#include <stdexcept>

#include "core/random.h"
#include "core/text.h"
#include "thinwire/transport/tcp.h"
#include "transport/tcp/address.h"

namespace thinwire {
namespace {

using tcp::parse_integer_in_range;

// The names of one launcher's environment variables. Null where the launcher sets none.
struct Launcher {
  const char* rank;
  const char* size;
  const char* local_size;
  const char* job;
};

constexpr Launcher kTorchrun{"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"};
constexpr Launcher kOpenMpi{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                            "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE"};
constexpr Launcher kHydra{"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", nullptr};
constexpr Launcher kSlurm{"SLURM_PROCID", "SLURM_NTASKS", nullptr, "SLURM_JOB_ID"};

std::optional<std::string> optional_variable(const char* name) {
  return name != nullptr ? environment(name) : std::nullopt;
}

// Whether srun started this process. A batch script or an interactive shell also has a rank, but
// has no other ranks to meet. Its step id is unset, or is one of the numbers that Slurm reserves.
bool in_slurm_step() {
  constexpr long long kFirstReservedStep = 0xfffffff0;
  const auto step = parse_integer(environment("SLURM_STEP_ID").value_or(""));
  return step ? *step < kFirstReservedStep : !environment("SLURM_JOB_NAME");
}

// Returns the innermost launcher, or null. Each launcher may itself have been started by one that
// is tested later here. srun sets PMI_RANK too.
const Launcher* find_launcher() {
  if (environment(kTorchrun.rank) || environment(kTorchrun.size)) return &kTorchrun;
  if (environment(kOpenMpi.rank)) return &kOpenMpi;
  const bool in_slurm = environment(kSlurm.rank) && environment(kSlurm.size);
  if (environment(kHydra.rank) && (!in_slurm || environment(kHydra.local_size))) return &kHydra;
  return in_slurm && in_slurm_step() ? &kSlurm : nullptr;
}

std::string required_variable(const char* name) {
  if (auto value = environment(name)) return *value;
  throw std::invalid_argument(
      cat(name, " is not set. A job needs RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, ",
          "which `thinwire run` and torchrun set for you"));
}

// The first name in a Slurm node list: "gpu[03-07,9]-ib,login" gives "gpu03-ib".
std::string first_node(std::string_view list) {
  std::string name;
  while (true) {
    const std::size_t stop = list.find_first_of("[,");
    name += list.substr(0, stop);
    if (stop == list.npos || list[stop] == ',') return name;
    list.remove_prefix(stop + 1);
    name += list.substr(0, list.find_first_of("-,]"));
    list.remove_prefix(std::min(list.find(']'), list.size() - 1) + 1);
  }
}

std::string host_of_rank_zero(const Launcher& launcher) {
  if (&launcher == &kTorchrun) required_variable("MASTER_ADDR");
  const auto nodes = environment("SLURM_STEP_NUM_NODES") ? environment("SLURM_STEP_NUM_NODES")
                                                         : environment("SLURM_NNODES");
  const bool one_host = &launcher == &kSlurm ? nodes == "1"
                                             : optional_variable(launcher.local_size) ==
                                                   optional_variable(launcher.size);
  if (one_host) return Rendezvous().host;
  if (&launcher == &kSlurm && !environment("MASTER_ADDR")) {
    for (const char* name : {"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"}) {
      if (const auto list = environment(name)) return first_node(*list);
    }
  }
  return required_variable("MASTER_ADDR");
}

// Takes the job id only from a launcher that started all ranks, whose variables a script may have
// copied into PyTorch's. Ranks that were numbered by hand may belong to different scheduler jobs.
std::string job_id(const Launcher& innermost) {
  const auto id_from = [&](const Launcher& launcher) {
    const bool started_all = optional_variable(launcher.size) == optional_variable(innermost.size);
    return started_all ? optional_variable(launcher.job) : std::nullopt;
  };
  if (const auto job = id_from(kTorchrun)) return *job;
  if (const auto job = id_from(kOpenMpi)) return *job;
  const auto job = in_slurm_step() ? id_from(kSlurm) : std::nullopt;
  return job ? cat(*job, ".", environment("SLURM_STEP_ID").value_or("")) : "";
}

std::uint16_t port_of_rank_zero(const Launcher& launcher) {
  const auto job = optional_variable(launcher.job);
  if (!job || &launcher == &kTorchrun || environment("MASTER_PORT")) {
    return parse_integer_in_range(required_variable("MASTER_PORT"), "MASTER_PORT", 1, UINT16_MAX);
  }
  // The port is below the ephemeral range, and depends on the job id, since jobs may share a node.
  return 20000 + hash(cat(*job, ".", environment("SLURM_STEP_ID").value_or(""))) % 10000;
}

}  // namespace

std::string host_id() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network {};
  ::stat("/proc/self/ns/net", &network);
  return cat(boot, " ", network.st_ino);
}

std::optional<int> mpi_launch_size() {
  for (const Launcher* mpi : {&kOpenMpi, &kHydra}) {
    // Scripts often copy MPI's variables into PyTorch's.
    const bool copied = environment(kTorchrun.rank) == environment(mpi->rank) &&
                        environment(kTorchrun.size) == environment(mpi->size);
    if (environment(mpi->size) && (find_launcher() == mpi || copied)) {
      return parse_integer_in_range(required_variable(mpi->size), mpi->size, 1, kMaxGroupSize);
    }
  }
  return std::nullopt;
}

Rendezvous Rendezvous::from_environment() {
  Rendezvous rendezvous{.token = environment("THINWIRE_TOKEN").value_or(""),
                        .address = environment("THINWIRE_ADDRESS").value_or("")};
  const Launcher* const launcher = find_launcher();
  if (launcher == nullptr) return rendezvous;
  rendezvous.size =
      parse_integer_in_range(required_variable(launcher->size), launcher->size, 1, kMaxGroupSize);
  rendezvous.rank = parse_integer_in_range(required_variable(launcher->rank), launcher->rank, 0,
                                           rendezvous.size - 1);
  if (rendezvous.size == 1) return rendezvous;
  rendezvous.job = job_id(*launcher);

  if (const auto coordinator = environment("THINWIRE_COORDINATOR")) {
    const auto address = tcp::Address::parse(*coordinator, "THINWIRE_COORDINATOR");
    if (address.port == 0) throw std::invalid_argument("THINWIRE_COORDINATOR must be HOST:PORT");
    rendezvous.host = address.host;
    rendezvous.port = address.port;
    return rendezvous;
  }
  rendezvous.host = host_of_rank_zero(*launcher);
  rendezvous.port = port_of_rank_zero(*launcher);
  return rendezvous;
}

}  // namespace thinwire
