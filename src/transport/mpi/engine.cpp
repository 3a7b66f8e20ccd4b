#include "transport/mpi/engine.h"

#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <deque>
#include <new>
#include <thread>

#include "core/text.h"
#include "thinwire/core/error.h"
#include "thinwire/transport/carrier.h"
#include "thinwire/transport/engines.h"
#include "thinwire/transport/secret.h"
#include "thinwire/transport/tcp.h"
#include "transport/launchers.h"
#include "transport/tcp/address.h"

namespace thinwire {
namespace {

using namespace std::chrono_literals;

std::atomic<bool> job_failed = false;           // Reset whenever all ranks join a new group.
std::atomic<bool> transfers_abandoned = false;  // A carrier was destroyed with transfers in flight.

std::string error_text(int code) {
  char text[MPI_MAX_ERROR_STRING];
  int length = 0;
  MPI_Error_string(code, text, &length);
  return cat("MPI failed (", std::string_view(text, length), ")");
}

void check(int code) {
  if (code != MPI_SUCCESS) throw Error(error_text(code));
}

bool finalized() {
  int done = 0;
  MPI_Finalized(&done);
  return done != 0;
}

void initialize() {
  if (finalized()) throw Error("MPI has already been finalized");
  int ready = 0;
  int level = 0;
  MPI_Initialized(&ready);
  if (ready == 0) {
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level));
    static const pid_t process = ::getpid();
    // MPI_Finalize waits for every rank, with no deadline, so it is skipped after a failure. The
    // launcher then ends the job.
    const auto finalize = [](int status, void* /*argument*/) {
      const bool clean = status == 0 && !job_failed && !transfers_abandoned;
      if (clean && ::getpid() == process && !finalized()) MPI_Finalize();
    };
    ::on_exit(finalize, nullptr);
  }
  MPI_Query_thread(&level);
  if (level < MPI_THREAD_MULTIPLE) {
    throw Error("the engine 'mpi' needs MPI_THREAD_MULTIPLE: ask for it, or use the engine 'shm'");
  }
}

// Carries payloads by non-blocking point-to-point calls.
class MpiCarrier final : public Carrier {
 public:
  MpiCarrier(MPI_Comm communicator, int size) : communicator_(communicator), peers_(size) {}

  ~MpiCarrier() override {
    if (in_flight_ == 0 && !job_failed && !finalized()) MPI_Comm_free(&communicator_);
    if (in_flight_ == 0) return;
    transfers_abandoned = true;
    // MPI may still touch the buffers of transfers with a lost peer, so those are leaked on
    // purpose.
    [[maybe_unused]] const auto* leaked = new (std::nothrow) std::vector<Peer>(std::move(peers_));
  }

  void start(EventLoop& loop, Listener& listener) override {
    loop_ = &loop;
    listener_ = &listener;
  }

  std::optional<std::uint64_t> send(int peer, const Buffer& body) override {
    Transfer& transfer = peers_[peer].sends.emplace_back(Transfer{body});
    track_transfer(peer, MPI_Isend(body.data(), static_cast<int>(body.size()), MPI_BYTE, peer, 0,
                                   communicator_, &transfer.request));
    return 0;
  }

  void receive(int peer, std::size_t size, std::uint64_t /*ticket*/) override {
    Transfer& transfer = peers_[peer].receives.emplace_back(Transfer{pool_.allocate(size)});
    track_transfer(peer, MPI_Irecv(transfer.body.data(), static_cast<int>(size), MPI_BYTE, peer, 0,
                                   communicator_, &transfer.request));
  }

 private:
  struct Transfer {
    Buffer body;
    MPI_Request request = MPI_REQUEST_NULL;
  };
  struct Peer {
    std::deque<Transfer> sends;
    std::deque<Transfer> receives;
    bool broken = false;
  };

  // Records a transfer that has just been started with the MPI result `code`.
  void track_transfer(int peer, int code) {
    ++in_flight_;
    if (code != MPI_SUCCESS) fail(peer, code);
    poll_interval_ = {};
    schedule_poll();
  }

  // MPI makes progress only inside its own calls, and has no descriptor to wait on. So MPI is
  // polled while transfers are in flight, with a growing interval if no transfer completes.
  void schedule_poll() {
    EventLoop::Task task = [this, latest = std::weak_ptr(poll_token_ = std::make_shared<bool>())] {
      if (!latest.expired()) poll();
    };
    poll_interval_ < 16us ? loop_->post(std::move(task))
                          : loop_->post_after(poll_interval_, std::move(task));
  }

  void poll() {
    if (finalized()) return;
    poll_interval_ = std::min<Duration>(poll_interval_ + poll_interval_ / 2 + 1us, 1ms);
    for (int peer = 0; peer < std::ssize(peers_); ++peer) {
      const std::size_t before = in_flight_;
      while (pop_completed(peer, peers_[peer].sends)) listener_->on_sent(peer);
      while (auto body = pop_completed(peer, peers_[peer].receives))
        listener_->on_received(peer, *body);
      if (in_flight_ == before) continue;
      poll_interval_ = {};
      listener_->on_progress(peer);
    }
    if (in_flight_ > 0) schedule_poll();
  }

  // If the oldest of `transfers` has completed, removes it and returns its payload.
  std::optional<Buffer> pop_completed(int peer, std::deque<Transfer>& transfers) {
    if (transfers.empty() || peers_[peer].broken) return std::nullopt;
    int completed = 0;
    const int code = MPI_Test(&transfers.front().request, &completed, MPI_STATUS_IGNORE);
    if (code != MPI_SUCCESS) fail(peer, code);
    if (code != MPI_SUCCESS || completed == 0) return std::nullopt;
    Buffer body = std::move(transfers.front().body);
    transfers.pop_front();
    --in_flight_;
    return body;
  }

  void fail(int peer, int code) {
    peers_[peer].broken = true;
    listener_->on_broken(peer, error_text(code));
  }

  MPI_Comm communicator_;
  std::vector<Peer> peers_;
  BufferPool pool_;
  EventLoop* loop_ = nullptr;
  Listener* listener_ = nullptr;
  std::size_t in_flight_ = 0;
  Duration poll_interval_{};
  std::shared_ptr<bool> poll_token_;  // Replacing this cancels the scheduled poll.
};

// The collectives of the rendezvous. Blocking MPI calls have no deadline and ignore Ctrl-C, so
// these use the non-blocking calls.
class Bootstrap {
 public:
  Bootstrap(Duration timeout, const std::function<void()>& poll) : timeout_(timeout), poll_(poll) {
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Comm_idup(MPI_COMM_WORLD, &buffers_->communicator, &request));
    wait(request);
    MPI_Comm_set_errhandler(communicator(), MPI_ERRORS_RETURN);
    MPI_Comm_rank(communicator(), &rank);
    MPI_Comm_size(communicator(), &size);
  }

  MPI_Comm communicator() const { return buffers_->communicator; }

  /// Returns rank 0's `text` on every rank.
  std::string broadcast(const std::string& text) {
    buffers_->text = {};
    text.copy(buffers_->text.data(), buffers_->text.size() - 1);
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Ibcast(buffers_->text.data(), sizeof(Buffers::text), MPI_CHAR, 0, communicator(),
                     &request));
    wait(request);
    buffers_->text.back() = '\0';
    return buffers_->text.data();
  }

  bool on_all_ranks(bool condition) {
    buffers_->flag = condition;
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Iallreduce(MPI_IN_PLACE, &buffers_->flag, 1, MPI_INT, MPI_LAND, communicator(),
                         &request));
    wait(request);
    return buffers_->flag != 0;
  }

  int rank = 0;
  int size = 1;

 private:
  // The memory that a pending MPI request writes to.
  struct Buffers {
    MPI_Comm communicator = MPI_COMM_NULL;
    std::array<char, 512> text{};
    int flag = 0;
  };

  void wait(MPI_Request& request) try {
    const auto deadline = std::chrono::steady_clock::now() + timeout_;
    for (int completed = 0;
         check(MPI_Test(&request, &completed, MPI_STATUS_IGNORE)), completed == 0;) {
      if (poll_) poll_();
      if (std::chrono::steady_clock::now() > deadline) {
        throw TimeoutError(cat("this rank waited ", describe(timeout_), " for the others to join"));
      }
      std::this_thread::sleep_for(200us);
    }
  } catch (...) {
    // The request cannot be cancelled, so its buffers are leaked on purpose.
    [[maybe_unused]] const Buffers* leaked = buffers_.release();
    throw;
  }

  Duration timeout_;
  const std::function<void()>& poll_;
  std::unique_ptr<Buffers> buffers_ = std::make_unique<Buffers>();
};

std::string own_host_name() {
  if (const auto address = environment("THINWIRE_ADDRESS")) {
    return tcp::Address::parse(*address, "THINWIRE_ADDRESS").host;
  }
  char name[256] = {};
  ::gethostname(name, sizeof name - 1);
  return environment("MASTER_ADDR").value_or(name);
}

// Forms the TCP mesh, and adds MPI as its carrier. The job's token is broadcast over MPI, which is
// trusted with the data anyway.
Endpoint join(Duration timeout, const std::function<void()>& poll) {
  Bootstrap bootstrap(timeout, poll);
  if (const auto launched = mpi_launch_size(); launched && *launched != bootstrap.size) {
    throw Error(cat("the launcher started ", *launched, " ranks, and MPI sees ", bootstrap.size,
                    ": use the mpirun of the MPI that Thinwire was built with"));
  }
  Rendezvous rendezvous{.rank = bootstrap.rank,
                        .size = bootstrap.size,
                        .token = bootstrap.broadcast(make_secret()),
                        .address = environment("THINWIRE_ADDRESS").value_or(""),
                        .engine = "mpi",
                        .poll = poll};
  if (!bootstrap.on_all_ranks(bootstrap.broadcast(host_id()) == host_id())) {
    rendezvous.host = bootstrap.broadcast(own_host_name());
  }
  if (bootstrap.rank == 0) {
    rendezvous.on_listening = [&](std::uint16_t port) { bootstrap.broadcast(cat(port)); };
  } else {
    rendezvous.port = parse_integer(bootstrap.broadcast("")).value_or(0);
  }
  Endpoint endpoint = connect_tcp(rendezvous, timeout);
  job_failed = false;
  endpoint.chunk_bytes = kCarriedChunkBytes;
  endpoint.on_failure = [] { job_failed = true; };
  offload(endpoint, std::make_unique<MpiCarrier>(bootstrap.communicator(), bootstrap.size));
  return endpoint;
}

}  // namespace

bool has_mpi() { return true; }

Endpoint connect_mpi(Duration timeout, const std::function<void()>& poll) {
  initialize();
  try {
    return join(timeout, poll);
  } catch (...) {
    job_failed = true;
    throw;
  }
}

}  // namespace thinwire
