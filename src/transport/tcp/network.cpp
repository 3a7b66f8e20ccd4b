// Implements `open_tls_network`: the `Network` of a swarm, over TCP and TLS.

#include "thinwire/transport/network.h"

#include "transport/tcp/connection.h"  // Before any of Asio.

#include <asio/ip/udp.hpp>
#include <asio/steady_timer.hpp>
#include <map>
#include <set>

#include "core/random.h"
#include "core/text.h"
#include "core/thread_loop.h"
#include "transport/tcp/address.h"
#include "transport/tcp/close_on_fork.h"
#include "transport/tcp/connector.h"
#include "transport/tcp/token.h"

namespace thinwire::tcp {
namespace {

using namespace std::chrono_literals;
using Tcp = asio::ip::tcp;

constexpr std::size_t kMaxUnauthenticated = 256;
constexpr Duration kHandshakeTimeout = 30s;

Tcp::endpoint resolve(asio::io_context& context, const Address& address) {
  const auto entries = Tcp::resolver(context).resolve(address.host, cat(address.port));
  return {ipv4_first(entries).at(0), address.port};
}

std::string first_external_address() {
  for (const Interface& interface : interfaces()) {
    const bool is_v4 = asio::ip::make_address(interface.address).is_v4();
    if (interface.external && is_v4) return interface.address;
  }
  return "127.0.0.1";
}

// This host's address on the route to `toward`. With no such route, its first external address.
std::string own_address(asio::io_context& context, const std::string& toward) {
  if (toward.empty()) return first_external_address();
  try {
    const Tcp::endpoint target = resolve(context, Address::parse(toward, "a peer's address"));
    asio::ip::udp::socket probe(context);
    probe.connect({target.address(), target.port()});  // Picks a route and sends nothing.
    return probe.local_endpoint().address().to_string();
  } catch (const std::system_error&) {
    return first_external_address();
  }
}

// Dials and accepts TLS connections. The receiver learns of an accepted connection only with its
// first frame, which proves that the other end has the key.
class TlsNetwork final : public Network, Transport::Receiver {
  // Wraps `handler` so that it does nothing once the network is destroyed, or once the connection
  // `id` is closed. An id of -1 means no particular connection.
  auto while_open(int id, auto handler) {
    return [=, this, alive = std::weak_ptr(alive_)](const auto&... arguments) -> void {
      if (!alive.expired() && (id < 0 || connections_.contains(id))) handler(arguments...);
    };
  }

 public:
  TlsNetwork(asio::io_context& context, TlsKey key) : context_(context), key_(std::move(key)) {}
  ~TlsNetwork() override {
    if (acceptor_.is_open()) CloseOnFork::sockets().remove(acceptor_.native_handle());
    while (!connections_.empty()) disconnect(connections_.begin()->first);
  }

  Tcp::endpoint listen(const Address& address) {
    try {
      acceptor_ = Tcp::acceptor(context_, resolve(context_, address));
      set_close_on_exec(acceptor_.native_handle());
      CloseOnFork::sockets().add(acceptor_.native_handle());
      return acceptor_.local_endpoint();
    } catch (const std::system_error& error) {
      throw Error(cat("cannot listen on ", address.text(), " (", error.code().message(), ")"));
    }
  }

  void start(Transport::Receiver& receiver, const BufferPool& pool) override {
    receiver_ = &receiver;
    pool_ = pool;
    if (acceptor_.is_open()) accept();
  }

  int dial(const std::string& address) override {
    const int id = add_connection(/*is_client=*/true);
    Address parsed;
    try {
      parsed = Address::parse(address, "its address");
    } catch (const std::invalid_argument& error) {
      asio::post(context_, while_open(id, [=, this, why = std::string(error.what())] {
                   on_closed(id, why);
                 }));
      return id;
    }
    std::error_code not_numeric;
    if (const auto numeric = asio::ip::make_address(parsed.host, not_numeric); !not_numeric) {
      connect(id, {numeric}, parsed.port);
      return id;
    }
    resolver_.async_resolve(parsed.host, cat(parsed.port),
                            while_open(id, [=, this](std::error_code error, const auto& entries) {
                              error ? on_closed(id, error.message())
                                    : connect(id, ipv4_first(entries), parsed.port);
                            }));
    return id;
  }

  void send(int id, Frame frame) override {
    connections_.at(id).connection->send(std::move(frame));
    unflushed_.insert(id);
  }
  void flush() override {
    for (const int id : std::exchange(unflushed_, {})) connections_.at(id).connection->flush();
  }
  void disconnect(int id) override {
    if (const auto entry = connections_.extract(id)) entry.mapped().connection->close();
    unauthenticated_.erase(id);
    unflushed_.erase(id);
  }
  Counters counters(int id) override { return connections_.at(id).connection->counters(); }

 private:
  struct ConnectionState {
    std::shared_ptr<Connection> connection;
    Tcp::socket dialling;  // The socket, until it is connected.
    // Limits how long an accepted connection has to authenticate.
    asio::steady_timer handshake_timer;
  };

  int add_connection(bool is_client) {
    const int id = static_cast<int>(next_id_++ % INT32_MAX);
    auto connection =
        std::make_shared<Connection>(context_, id, std::make_unique<Tls>(key_, is_client));
    connections_.emplace(
        id, ConnectionState{connection, Tcp::socket(context_), asio::steady_timer(context_)});
    return id;
  }

  // Tries each of `candidates` in turn.
  void connect(int id, IpAddresses candidates, std::uint16_t port) {
    const Tcp::endpoint target(candidates.front(), port);
    candidates.erase(candidates.begin());
    Tcp::socket& socket = connections_.at(id).dialling = Tcp::socket(context_);
    socket.async_connect(target, while_open(id, [=, this, &socket](std::error_code error) {
                           // A socket that dials an unused local port may get connected to itself.
                           if (!error && socket.local_endpoint(error) == target)
                             error = asio::error::connection_refused;
                           if (!error) return start_connection(id, std::move(socket));
                           if (!candidates.empty()) return connect(id, candidates, port);
                           on_closed(id, error.message());
                         }));
  }

  void accept() {
    acceptor_.async_accept(
        accepted_socket_, while_open(-1, [this](std::error_code error) {
          if (error) {  // For example, no descriptors are left. An immediate retry would fail too.
            accept_retry_timer_.expires_after(50ms);
            return accept_retry_timer_.async_wait(
                while_open(-1, [this](std::error_code) { accept(); }));
          }
          // The oldest unauthenticated connection is dropped for a new one, so that silent
          // connections cannot keep a peer out.
          if (unauthenticated_.size() == kMaxUnauthenticated) disconnect(*unauthenticated_.begin());
          const int id = add_connection(/*is_client=*/false);
          unauthenticated_.insert(id);
          asio::steady_timer& timer = connections_.at(id).handshake_timer;
          timer.expires_after(kHandshakeTimeout);
          timer.async_wait(while_open(id, [=, this](std::error_code) {
            if (unauthenticated_.contains(id)) disconnect(id);
          }));
          start_connection(id, std::move(accepted_socket_));
          accept();
        }));
  }

  void start_connection(int id, Tcp::socket socket) {
    std::error_code ignored;
    set_close_on_exec(socket.native_handle());
    socket.set_option(Tcp::no_delay(true), ignored);
    Connection& connection = *connections_.at(id).connection;
    connection.attach(std::move(socket));
    connection.start(*this, pool_);
  }

  void on_frame(int id, Frame frame) override {
    unauthenticated_.erase(id);
    receiver_->on_frame(id, std::move(frame));
  }
  void on_activity() override {}
  void on_closed(int id, const std::string& why) override {
    if (!unauthenticated_.contains(id)) receiver_->on_closed(id, why);
    disconnect(id);
  }

  asio::io_context& context_;
  const TlsKey key_;
  Transport::Receiver* receiver_ = nullptr;
  BufferPool pool_;
  Tcp::acceptor acceptor_{context_};
  Tcp::socket accepted_socket_{context_};
  Tcp::resolver resolver_{context_};
  asio::steady_timer accept_retry_timer_{context_};
  std::map<int, ConnectionState> connections_;
  std::set<int> unauthenticated_;  // Accepted connections that have not yet delivered a frame.
  std::set<int> unflushed_;
  std::uint64_t next_id_ = 0;
  std::shared_ptr<int> alive_ = std::make_shared<int>();
};

}  // namespace
}  // namespace thinwire::tcp

namespace thinwire {

Uplink open_tls_network(const TlsNetworkOptions& options) {
  const auto loop = std::make_shared<ThreadLoop>();
  auto network = std::make_unique<tcp::TlsNetwork>(loop->context(),
                                                   tcp::TlsKey(options.secret, options.purpose));
  std::string address;
  if (options.listen) {
    const auto at = network->listen(tcp::Address::parse(*options.listen, "listen", 0));
    const std::string host = at.address().is_unspecified()
                                 ? tcp::own_address(loop->context(), options.toward)
                                 : at.address().to_string();
    address = tcp::Address{host, at.port()}.text();
  }
  return {loop, std::move(network), address, hash(tcp::random_name())};
}

}  // namespace thinwire
