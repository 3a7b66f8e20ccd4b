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

std::atomic<bool> job_failed = false;  // Since all ranks last met.
std::atomic<bool> transfers_abandoned = false;

std::string explain(int code) {
  char text[MPI_MAX_ERROR_STRING];
  int length = 0;
  MPI_Error_string(code, text, &length);
  return cat("MPI failed (", std::string_view(text, length), ")");
}

void check(int code) {
  if (code != MPI_SUCCESS) throw Error(explain(code));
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
    // Finalizing waits for every rank, with no deadline. Without it, the launcher ends the job.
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

class MpiCarrier final : public Carrier {
 public:
  MpiCarrier(MPI_Comm communicator, int size) : communicator_(communicator), peers_(size) {}

  ~MpiCarrier() override {
    if (active_ == 0 && !job_failed && !finalized()) MPI_Comm_free(&communicator_);
    // MPI may yet touch the buffers of a peer that was lost, so they are never freed.
    if (active_ == 0) return;
    transfers_abandoned = true;
    [[maybe_unused]] const auto* kept = new (std::nothrow) std::vector<Peer>(std::move(peers_));
  }

  void start(EventLoop& loop, Listener& listener) override {
    loop_ = &loop;
    listener_ = &listener;
  }

  std::optional<std::uint64_t> send(int peer, const Buffer& body) override {
    Transfer& transfer = peers_[peer].sends.emplace_back(Transfer{body});
    begin(peer, MPI_Isend(body.data(), static_cast<int>(body.size()), MPI_BYTE, peer, 0,
                          communicator_, &transfer.request));
    return 0;
  }

  void receive(int peer, std::size_t size, std::uint64_t /*ticket*/) override {
    Transfer& transfer = peers_[peer].receipts.emplace_back(Transfer{pool_.allocate(size)});
    begin(peer, MPI_Irecv(transfer.body.data(), static_cast<int>(size), MPI_BYTE, peer, 0,
                          communicator_, &transfer.request));
  }

 private:
  struct Transfer {
    Buffer body;
    MPI_Request request = MPI_REQUEST_NULL;
  };
  struct Peer {
    std::deque<Transfer> sends;
    std::deque<Transfer> receipts;
    bool broken = false;
  };

  void begin(int peer, int code) {
    ++active_;
    if (code != MPI_SUCCESS) fail(peer, code);
    pause_ = {};
    schedule();
  }

  // MPI moves bytes only inside its own calls, and has nothing to sleep on. So it is polled while
  // transfers are under way, ever more rarely if none of them ends.
  void schedule() {
    EventLoop::Task task = [this, latest = std::weak_ptr(poll_ = std::make_shared<bool>())] {
      if (!latest.expired()) poll();
    };
    pause_ < 16us ? loop_->post(std::move(task)) : loop_->post_after(pause_, std::move(task));
  }

  void poll() {
    if (finalized()) return;
    pause_ = std::min<Duration>(pause_ + pause_ / 2 + 1us, 1ms);
    for (int peer = 0; peer < std::ssize(peers_); ++peer) {
      const std::size_t before = active_;
      while (take_ended(peer, peers_[peer].sends)) listener_->on_sent(peer);
      while (auto body = take_ended(peer, peers_[peer].receipts))
        listener_->on_received(peer, *body);
      if (active_ == before) continue;
      pause_ = {};
      listener_->on_progress(peer);
    }
    if (active_ > 0) schedule();
  }

  std::optional<Buffer> take_ended(int peer, std::deque<Transfer>& transfers) {
    if (transfers.empty() || peers_[peer].broken) return std::nullopt;
    int ended = 0;
    const int code = MPI_Test(&transfers.front().request, &ended, MPI_STATUS_IGNORE);
    if (code != MPI_SUCCESS) fail(peer, code);
    if (code != MPI_SUCCESS || ended == 0) return std::nullopt;
    Buffer body = std::move(transfers.front().body);
    transfers.pop_front();
    --active_;
    return body;
  }

  void fail(int peer, int code) {
    peers_[peer].broken = true;
    listener_->on_broken(peer, explain(code));
  }

  MPI_Comm communicator_;
  std::vector<Peer> peers_;
  BufferPool pool_;
  EventLoop* loop_ = nullptr;
  Listener* listener_ = nullptr;
  std::size_t active_ = 0;
  Duration pause_{};
  std::shared_ptr<bool> poll_;  // Replacing it cancels the poll that is waiting.
};

// MPI's own calls have no deadline and ignore Ctrl-C, so the non-blocking ones are used.
class Meeting {
 public:
  Meeting(Duration timeout, const std::function<void()>& poll) : timeout_(timeout), poll_(poll) {
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Comm_idup(MPI_COMM_WORLD, &shared_->communicator, &request));
    wait(request);
    MPI_Comm_set_errhandler(communicator(), MPI_ERRORS_RETURN);
    MPI_Comm_rank(communicator(), &rank);
    MPI_Comm_size(communicator(), &size);
  }

  MPI_Comm communicator() const { return shared_->communicator; }

  /// Rank 0's text.
  std::string broadcast(const std::string& text) {
    shared_->text = {};
    text.copy(shared_->text.data(), shared_->text.size() - 1);
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Ibcast(shared_->text.data(), sizeof(Shared::text), MPI_CHAR, 0, communicator(),
                     &request));
    wait(request);
    shared_->text.back() = '\0';
    return shared_->text.data();
  }

  bool on_all_ranks(bool holds) {
    shared_->flag = holds;
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Iallreduce(MPI_IN_PLACE, &shared_->flag, 1, MPI_INT, MPI_LAND, communicator(),
                         &request));
    wait(request);
    return shared_->flag != 0;
  }

  int rank = 0;
  int size = 1;

 private:
  struct Shared {
    MPI_Comm communicator = MPI_COMM_NULL;
    std::array<char, 512> text{};
    int flag = 0;
  };

  void wait(MPI_Request& request) try {
    const auto deadline = std::chrono::steady_clock::now() + timeout_;
    for (int ended = 0; check(MPI_Test(&request, &ended, MPI_STATUS_IGNORE)), ended == 0;) {
      if (poll_) poll_();
      if (std::chrono::steady_clock::now() > deadline) {
        throw TimeoutError(cat("this rank waited ", describe(timeout_), " for the others to join"));
      }
      std::this_thread::sleep_for(200us);
    }
  } catch (...) {
    [[maybe_unused]] const Shared* kept = shared_.release();  // The request cannot be cancelled.
    throw;
  }

  Duration timeout_;
  const std::function<void()>& poll_;
  std::unique_ptr<Shared> shared_ = std::make_unique<Shared>();
};

std::string own_host_name() {
  if (const auto address = environment("THINWIRE_ADDRESS")) {
    return tcp::Address::parse(*address, "THINWIRE_ADDRESS").host;
  }
  char name[256] = {};
  ::gethostname(name, sizeof name - 1);
  return environment("MASTER_ADDR").value_or(name);
}

// MPI is trusted with the token, as it is with the data.
Endpoint join(Duration timeout, const std::function<void()>& poll) {
  Meeting meeting(timeout, poll);
  if (const auto launched = mpi_launch_size(); launched && *launched != meeting.size) {
    throw Error(cat("the launcher started ", *launched, " ranks, and MPI sees ", meeting.size,
                    ": use the mpirun of the MPI that Thinwire was built with"));
  }
  Rendezvous rendezvous{.rank = meeting.rank,
                        .size = meeting.size,
                        .token = meeting.broadcast(make_secret()),
                        .address = environment("THINWIRE_ADDRESS").value_or(""),
                        .engine = "mpi",
                        .poll = poll};
  if (!meeting.on_all_ranks(meeting.broadcast(host_id()) == host_id())) {
    rendezvous.host = meeting.broadcast(own_host_name());
  }
  if (meeting.rank == 0) {
    rendezvous.on_listening = [&](std::uint16_t port) { meeting.broadcast(cat(port)); };
  } else {
    rendezvous.port = parse_integer(meeting.broadcast("")).value_or(0);
  }
  Endpoint endpoint = connect_tcp(rendezvous, timeout);
  job_failed = false;
  endpoint.chunk_bytes = kCarriedChunkBytes;
  endpoint.on_failure = [] { job_failed = true; };
  offload(endpoint, std::make_unique<MpiCarrier>(meeting.communicator(), meeting.size));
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
