// How a job forms. Every rank dials rank 0 and tells it where it listens itself. Once all are
// there, rank 0 sends each the whole table. Each then dials the ranks below it and accepts those
// above. No port stays open afterwards.

#include "transport/tcp/mesh.h"

#include "transport/tcp/handshake.h"  // Before any of Asio.

#include <fcntl.h>

#include <algorithm>
#include <asio/co_spawn.hpp>
#include <asio/io_context.hpp>
#include <asio/redirect_error.hpp>
#include <asio/steady_timer.hpp>
#include <asio/use_awaitable.hpp>
#include <list>

#include "core/bytes.h"
#include "core/shared_error.h"
#include "thinwire/transport/secret.h"
#include "transport/tcp/token.h"

namespace thinwire::tcp {
namespace {

using namespace std::chrono_literals;
using asio::awaitable;
using asio::use_awaitable;
using Clock = std::chrono::steady_clock;
using SocketAddress = asio::ip::tcp::endpoint;

constexpr Duration kPollPeriod = 50ms;
// For a rank that is known to be up to answer. A large job on few cores needs most of it.
constexpr Duration kAnswerLimit = 30s;
constexpr std::size_t kMaxStrangers = 128;
constexpr std::size_t kMaxTable = std::size_t{1024} * kMaxGroupSize;

void keep_from_children(int descriptor) { ::fcntl(descriptor, F_SETFD, FD_CLOEXEC); }

class Mesh {
 public:
  Mesh(const Rendezvous& rendezvous, const std::string& card, Duration timeout)
      : rendezvous_(rendezvous),
        rank_(rendezvous.rank),
        size_(rendezvous.size),
        coordinator_{rendezvous.host == "localhost" ? "127.0.0.1" : rendezvous.host,
                     rendezvous.port},
        loopback_(is_loopback(rendezvous.host)),
        timeout_(timeout),
        credentials_{.token = rendezvous.token},
        table_(size_),
        cards_(size_) {
    cards_[rank_] = card;
    if (const auto secret = find_secret(rendezvous.secret)) key_.emplace(*secret, "group");
    for (int rank = 0; rank < size_; ++rank) streams_.emplace_back(context_);
    if (!rendezvous.address.empty()) {
      table_[rank_] = Address::parse(rendezvous.address, "THINWIRE_ADDRESS");
    }
  }

  Connections connect() {
    allow(timeout_, [this] {
      throw TimeoutError(cat("rank ", rank_, " waited ", describe(timeout_), " for ", awaited()));
    });
    spawn(rank_ == 0 ? coordinate() : join());
    try {
      while (!done_) {
        context_.run_for(kPollPeriod);
        if (rendezvous_.poll) rendezvous_.poll();
        if (!done_ && Clock::now() > deadline_) on_deadline_();
      }
    } catch (const std::system_error& error) {
      throw Error(cat("rank ", rank_, " cannot join its job: ", error.what()));
    } catch (const Error&) {
      if (rank_ == 0) tell_everyone(std::current_exception());
      throw;
    }

    std::vector<Socket> sockets(size_);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      const bool is_v6 = streams_[peer].local_endpoint().address().is_v6();
      sockets[peer] = Socket(streams_[peer].release(), is_v6, std::move(streams_[peer].tls));
    }
    return {std::move(sockets), cards_};
  }

 private:
  awaitable<void> coordinate() {
    const std::vector<SocketAddress> addresses = co_await resolve(coordinator_);
    if (addresses.empty()) throw Error(trouble_);
    if (loopback_ && !key_ && credentials_.token.empty()) {
      token_file_.emplace();
      credentials_.token = token_file_->token();
      credentials_.token_file = token_file_->name();
    }
    listen(addresses.front().address(), coordinator_.port);
    coordinator_.port = acceptor_.local_endpoint().port();
    if (rendezvous_.on_listening) rendezvous_.on_listening(coordinator_.port);
    co_await accept_higher_ranks();

    ByteWriter table;
    table.put<std::uint8_t>(1).put_text(random_name());
    for (const Address& address : table_) table.put_text(address.host).put(address.port);
    for (const std::string& card : cards_) table.put_text(card);
    for (int peer = 1; peer < size_; ++peer) {
      try {
        co_await write_message(streams_[peer], table.bytes());
      } catch (const std::system_error&) {
        continue;  // The first operation will report it. The others still need their table.
      }
    }
    finish();
  }

  awaitable<void> join() {
    for (Duration pause = 2ms; !co_await greet_coordinator();
         pause = std::min(2 * pause, 4 * kPollPeriod)) {
      asio::steady_timer timer(context_, pause);
      co_await timer.async_wait(use_awaitable);
    }
    trouble_.clear();
    try {
      read_table(co_await read_message(streams_[0], kMaxTable));
    } catch (const std::system_error&) {
      throw PeerLostError(0, cat("rank ", rank_, " lost rank 0 while the job was forming"));
    }

    allow(std::min(timeout_, kAnswerLimit), [this] {
      const int peer = missing().front();
      throw PeerLostError(
          peer, cat("rank ", rank_, " at ", table_[rank_].text(), " and rank ", peer, " at ",
                    table_[peer].text(), " cannot reach each other", kAdvice));
    });
    for (int peer = 1; peer < rank_; ++peer) spawn(dial_lower_rank(peer));
    co_await accept_higher_ranks();
    while (!missing().empty()) co_await next_arrival();
    finish();
  }

  // Returns false if rank 0 is not there yet.
  awaitable<bool> greet_coordinator() {
    Stream stream(context_);
    if (!co_await dial(stream, coordinator_)) co_return false;
    const asio::ip::address route = stream.local_endpoint().address();
    if (!acceptor_.is_open()) listen(route, table_[rank_].port);
    Hello hello{rank_, size_, table_[rank_], cards_[rank_]};
    if (hello.address.host.empty()) hello.address.host = route.to_string();
    hello.address.port = acceptor_.local_endpoint().port();

    const std::string who = cat("the program at ", coordinator_.text());
    asio::steady_timer limit(context_, kAnswerLimit);
    limit.async_wait([who](std::error_code cancelled) {
      if (!cancelled)
        throw PeerLostError(0, who +
                                   " does not answer: it is frozen, is not rank 0, or has a secret "
                                   "that this rank lacks");
    });
    try {
      credentials_.token = rendezvous_.token;
      if (!co_await answer(stream, credentials_, hello, loopback_ && !key_)) {
        throw Error(who + " has another token: give every rank the same THINWIRE_TOKEN");
      }
    } catch (const TlsError& error) {
      throw Error(cat(who, " has another secret, or none (", error.what(), ")"));
    } catch (const DecodeError& error) {
      throw Error(cat(who, " is not rank 0 of a Thinwire job like this one (", error.what(), ")"));
    } catch (const std::system_error& error) {
      trouble_ = error.code().message();
      co_return false;
    }
    streams_[0] = std::move(stream);
    co_return true;
  }

  void read_table(const Message& message) {
    ByteReader reader(message, "table of ranks");
    if (reader.get<std::uint8_t>() == 0) std::rethrow_exception(get_error(reader));
    credentials_.job = reader.get_text();
    for (Address& address : table_) {
      address.host = printable(reader.get_text());
      address.port = reader.get<std::uint16_t>();
      // A rank that reached rank 0 over loopback shares its host, wherever that is from here.
      if (is_loopback(address.host) && !loopback_) address.host = coordinator_.host;
    }
    for (std::string& card : cards_) card = reader.get_text();
  }

  awaitable<void> dial_lower_rank(int peer) {
    Stream stream(context_);
    const Hello hello{rank_, size_, {}};
    try {
      if (co_await dial(stream, table_[peer])) {
        if (co_await answer(stream, credentials_, hello, /*loopback=*/false)) {
          co_return admit(peer, std::move(stream));
        }
        trouble_ = "it belongs to another job";
      }
    } catch (const std::exception& error) {
      trouble_ = error.what();
    }
    throw PeerLostError(peer, cat("rank ", rank_, " cannot reach rank ", peer, " at ",
                                  table_[peer].text(), " (", trouble_, ")", kAdvice));
  }

  // The port is closed on return, so a rank that goes on to another job cannot dial into this one.
  awaitable<void> accept_higher_ranks() {
    spawn(accept_all());
    const auto higher = std::span(streams_).subspan(rank_ + 1);
    while (!std::ranges::all_of(higher, &Stream::is_open)) co_await next_arrival();
    acceptor_.close();
  }

  awaitable<void> accept_all() {
    while (acceptor_.is_open()) {
      auto stream = std::make_shared<Stream>(context_);
      try {
        co_await acceptor_.async_accept(*stream, use_awaitable);
        prepare(*stream, /*dialled=*/false);
      } catch (const std::system_error& error) {
        if (error.code() == asio::error::no_descriptors) throw;
        continue;
      }
      // Connections that say nothing make way for newer ones, so they cannot keep a rank out.
      if (strangers_.size() == kMaxStrangers) {
        strangers_.front()->close();
        strangers_.pop_front();
      }
      strangers_.push_back(stream);
      spawn(interview(stream));
    }
  }

  awaitable<void> interview(std::shared_ptr<Stream> stream) {
    std::optional<Hello> hello;
    try {
      hello = co_await challenge(*stream, credentials_);
    } catch (const std::exception&) {
      hello.reset();  // Whatever a stranger does must not disturb the job.
    }
    strangers_.remove(stream);
    if (!hello || !stream->is_open() || !acceptor_.is_open()) co_return;

    std::string conflict;
    if (hello->size != size_) {
      conflict = cat("rank ", rank_, " has a world size of ", size_, ", and rank ", hello->rank,
                     " of ", hello->size);
    } else if (hello->rank <= rank_ || hello->rank >= size_ || streams_[hello->rank].is_open()) {
      conflict = cat("two processes claim to be rank ", hello->rank, " of ", size_);
    }
    if (!conflict.empty()) {
      streams_.push_back(std::move(*stream));  // So that it is told too.
      throw MismatchError(conflict);
    }
    if (rank_ == 0) {
      table_[hello->rank] = hello->address;
      cards_[hello->rank] = hello->card;
    }
    admit(hello->rank, std::move(*stream));
  }

  void tell_everyone(const std::exception_ptr& error) {
    ByteWriter refusal;
    put_error(refusal.put<std::uint8_t>(0), error, rank_);
    for (Stream& stream : streams_) try_to_write(stream, refusal.bytes());
  }

  // Leaves the reason for an empty answer in `trouble_`, as `dial` does for false.
  awaitable<std::vector<SocketAddress>> resolve(const Address& address) {
    std::error_code not_numeric;
    const auto numeric = asio::ip::make_address(address.host, not_numeric);
    std::vector<SocketAddress> found;
    if (!not_numeric) {
      found.emplace_back(numeric, address.port);
      co_return found;
    }
    try {
      asio::ip::tcp::resolver resolver(context_);
      const auto entries = co_await resolver.async_resolve(address.host, "", use_awaitable);
      for (const auto& entry : entries)
        found.emplace_back(entry.endpoint().address(), address.port);
    } catch (const std::system_error& error) {
      trouble_ = cat("cannot look up '", address.host, "': ", error.code().message());
    }
    std::stable_partition(found.begin(), found.end(),
                          [](const auto& at) { return at.address().is_v4(); });
    co_return found;
  }

  awaitable<bool> dial(Stream& stream, const Address& address) {
    const std::vector<SocketAddress> candidates = co_await resolve(address);
    for (const SocketAddress& candidate : candidates) {
      stream = Stream(context_, candidate.protocol());
      try {
        prepare(stream, /*dialled=*/true);
        // So that a port which this socket happens to get does not block a later listener.
        stream.set_option(asio::socket_base::reuse_address(true));
        co_await stream.async_connect(candidate, use_awaitable);
        // TCP lets a socket that dials an unused local port end up connected to itself.
        if (stream.local_endpoint() != candidate) co_return true;
      } catch (const std::system_error& error) {
        trouble_ = error.code().message();
      }
    }
    co_return false;
  }

  // On `address` itself if the job is on loopback, and otherwise on every interface of its family.
  void listen(const asio::ip::address& address, std::uint16_t port) {
    SocketAddress at(address, port);
    if (!loopback_) at = SocketAddress(at.protocol(), port);
    try {
      acceptor_.open(at.protocol());
      keep_from_children(acceptor_.native_handle());
      acceptor_.set_option(asio::socket_base::reuse_address(true));
      acceptor_.bind(at);
      acceptor_.listen();
    } catch (const std::system_error& error) {
      throw Error(cat("rank ", rank_, " cannot listen on port ", port, " (", error.code().message(),
                      "). Choose another ",
                      rank_ == 0 ? "where that is set, such as MASTER_PORT"
                                 : "with THINWIRE_ADDRESS=HOST:PORT"));
    }
  }

  void prepare(Stream& stream, bool dialled) const {
    if (key_) stream.tls = std::make_unique<Tls>(*key_, dialled);
    keep_from_children(stream.native_handle());
    stream.set_option(asio::ip::tcp::no_delay(true));
  }

  void admit(int peer, Stream stream) {
    streams_[peer] = std::move(stream);
    arrivals_.cancel();
  }

  awaitable<void> next_arrival() {
    std::error_code cancelled;
    co_await arrivals_.async_wait(asio::redirect_error(use_awaitable, cancelled));
  }

  std::vector<int> missing() const {
    std::vector<int> ranks;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_ && !streams_[peer].is_open()) ranks.push_back(peer);
    }
    return ranks;
  }

  std::string awaited() const {
    const std::string where = cat(" at ", coordinator_.text());
    if (rank_ == 0) return cat(describe_ranks(missing()), " to join", where);
    if (streams_[0].is_open()) return cat("the other ranks to join rank 0", where);
    return cat("rank 0", where, trouble_.empty() ? "" : cat(" (", trouble_, ")"));
  }

  void allow(Duration limit, std::function<void()> on_deadline) {
    deadline_ = Clock::now() + limit;
    on_deadline_ = std::move(on_deadline);
  }

  // An error comes out of `run_for`, and destroying the context then ends the other coroutines.
  void spawn(awaitable<void> task) {
    asio::co_spawn(context_, std::move(task), [](const std::exception_ptr& error) {
      if (error) std::rethrow_exception(error);
    });
  }

  void finish() {
    done_ = true;
    context_.stop();
  }

  static constexpr std::string_view kAdvice =
      ". If both are running, set THINWIRE_ADDRESS=HOST[:PORT] to where others can reach each";

  const Rendezvous& rendezvous_;
  const int rank_;
  const int size_;
  Address coordinator_;
  const bool loopback_;
  const Duration timeout_;
  Credentials credentials_;
  std::optional<TlsKey> key_;
  std::optional<TokenFile> token_file_;
  std::vector<Address> table_;
  std::vector<std::string> cards_;
  std::string trouble_;
  Clock::time_point deadline_;
  std::function<void()> on_deadline_;
  bool done_ = false;

  asio::io_context context_{1};
  asio::ip::tcp::acceptor acceptor_{context_};
  asio::steady_timer arrivals_{context_, Clock::time_point::max()};
  std::vector<Stream> streams_;
  std::list<std::shared_ptr<Stream>> strangers_;
};

}  // namespace

Connections connect_mesh(const Rendezvous& rendezvous, const std::string& card, Duration timeout) {
  if (rendezvous.size > kMaxGroupSize || rendezvous.rank < 0 ||
      rendezvous.rank >= rendezvous.size) {
    throw std::invalid_argument(cat("there is no rank ", rendezvous.rank, " in a group of ",
                                    rendezvous.size, " (the limit is ", kMaxGroupSize, ")"));
  }
  if (rendezvous.size == 1) return {std::vector<Socket>(1), {card}};
  return Mesh(rendezvous, card, timeout).connect();
}

}  // namespace thinwire::tcp
