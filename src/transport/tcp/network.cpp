#include "thinwire/transport/network.h"

#include "transport/tcp/connection.h"  // Before any of Asio.

#include <algorithm>
#include <asio/ip/udp.hpp>
#include <asio/steady_timer.hpp>
#include <map>
#include <set>

#include "core/random.h"
#include "core/text.h"
#include "core/thread_loop.h"
#include "transport/tcp/address.h"
#include "transport/tcp/parent_only.h"
#include "transport/tcp/token.h"

namespace thinwire::tcp {
namespace {

using namespace std::chrono_literals;
using Tcp = asio::ip::tcp;

constexpr std::size_t kMaxStrangers = 256;
constexpr Duration kHandshakeLimit = 30s;

// IPv4 first, as that is what a listener takes of a name with both.
std::vector<Tcp::endpoint> in_order(const Tcp::resolver::results_type& entries) {
  std::vector<Tcp::endpoint> found(entries.begin(), entries.end());
  std::stable_partition(found.begin(), found.end(),
                        [](const auto& at) { return at.address().is_v4(); });
  return found;
}

Tcp::endpoint resolve(asio::io_context& context, const Address& address) {
  return in_order(Tcp::resolver(context).resolve(address.host, cat(address.port))).at(0);
}

std::string first_outward_address() {
  for (const Interface& interface : interfaces()) {
    const bool is_v4 = asio::ip::make_address(interface.address).is_v4();
    if (interface.outward && is_v4) return interface.address;
  }
  return "127.0.0.1";
}

std::string own_address(asio::io_context& context, const std::string& toward) {
  if (toward.empty()) return first_outward_address();
  try {
    const Tcp::endpoint target = resolve(context, Address::parse(toward, "a peer's address"));
    asio::ip::udp::socket probe(context);
    probe.connect({target.address(), target.port()});  // Picks a route and sends nothing.
    return probe.local_endpoint().address().to_string();
  } catch (const std::system_error&) {
    return first_outward_address();
  }
}

class TlsNetwork final : public Network, Transport::Receiver {
  // Wraps `handler` so that it does nothing once the network has gone, or line `number` has.
  auto while_open(int number, auto handler) {
    return [=, this, alive = std::weak_ptr(alive_)](const auto&... arguments) -> void {
      if (!alive.expired() && (number < 0 || lines_.contains(number))) handler(arguments...);
    };
  }

 public:
  TlsNetwork(asio::io_context& context, TlsKey key) : context_(context), key_(std::move(key)) {}
  ~TlsNetwork() override {
    if (acceptor_.is_open()) ParentOnly::sockets().remove(acceptor_.native_handle());
    while (!lines_.empty()) disconnect(lines_.begin()->first);
  }

  Tcp::endpoint listen(const Address& address) {
    try {
      acceptor_ = Tcp::acceptor(context_, resolve(context_, address));
      keep_from_children(acceptor_.native_handle());
      ParentOnly::sockets().add(acceptor_.native_handle());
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
    const int number = add_line(/*dialled=*/true);
    Address parsed;
    try {
      parsed = Address::parse(address, "its address");
    } catch (const std::invalid_argument& error) {
      asio::post(context_, while_open(number, [=, this, why = std::string(error.what())] {
                   on_closed(number, why);
                 }));
      return number;
    }
    std::error_code is_name;
    if (const auto numeric = asio::ip::make_address(parsed.host, is_name); !is_name) {
      connect(number, {{numeric, parsed.port}});
      return number;
    }
    resolver_.async_resolve(
        parsed.host, cat(parsed.port),
        while_open(number, [=, this](std::error_code error, const auto& entries) {
          error ? on_closed(number, error.message()) : connect(number, in_order(entries));
        }));
    return number;
  }

  void send(int number, Frame frame) override {
    lines_.at(number).connection->send(std::move(frame));
    unflushed_.insert(number);
  }
  void flush() override {
    for (const int number : std::exchange(unflushed_, {})) lines_.at(number).connection->flush();
  }
  void disconnect(int number) override {
    if (const auto line = lines_.extract(number)) line.mapped().connection->close();
    strangers_.erase(number);
    unflushed_.erase(number);
  }
  Counters counters(int number) override { return lines_.at(number).connection->counters(); }

 private:
  struct Line {
    std::shared_ptr<Connection> connection;
    Tcp::socket dialling;
    asio::steady_timer handshake;
  };

  int add_line(bool dialled) {
    const int number = static_cast<int>(count_++ % INT32_MAX);
    auto connection =
        std::make_shared<Connection>(context_, number, std::make_unique<Tls>(key_, dialled));
    lines_.emplace(number, Line{connection, Tcp::socket(context_), asio::steady_timer(context_)});
    return number;
  }

  void connect(int number, std::vector<Tcp::endpoint> candidates) {
    const Tcp::endpoint target = candidates.front();
    candidates.erase(candidates.begin());
    Tcp::socket& socket = lines_.at(number).dialling = Tcp::socket(context_);
    socket.async_connect(target, while_open(number, [=, this, &socket](std::error_code error) {
                           // A socket that dials an unused local port may get connected to itself.
                           if (!error && socket.local_endpoint(error) == target)
                             error = asio::error::connection_refused;
                           if (!error) return begin(number, std::move(socket));
                           if (!candidates.empty()) return connect(number, candidates);
                           on_closed(number, error.message());
                         }));
  }

  void accept() {
    acceptor_.async_accept(
        arriving_, while_open(-1, [this](std::error_code error) {
          if (error) {  // Such as no descriptors, which trying again at once would not mend.
            pause_.expires_after(50ms);
            return pause_.async_wait(while_open(-1, [this](std::error_code) { accept(); }));
          }
          // Connections that say nothing make way for newer ones, so they cannot keep a peer out.
          if (strangers_.size() == kMaxStrangers) disconnect(*strangers_.begin());
          const int number = add_line(/*dialled=*/false);
          strangers_.insert(number);
          asio::steady_timer& limit = lines_.at(number).handshake;
          limit.expires_after(kHandshakeLimit);
          limit.async_wait(while_open(number, [=, this](std::error_code) {
            if (strangers_.contains(number)) disconnect(number);
          }));
          begin(number, std::move(arriving_));
          accept();
        }));
  }

  void begin(int number, Tcp::socket socket) {
    std::error_code ignored;
    keep_from_children(socket.native_handle());
    socket.set_option(Tcp::no_delay(true), ignored);
    Connection& connection = *lines_.at(number).connection;
    connection.attach(std::move(socket));
    connection.start(*this, pool_);
  }

  void on_frame(int number, Frame frame) override {
    strangers_.erase(number);
    receiver_->on_frame(number, std::move(frame));
  }
  void on_activity() override {}
  void on_closed(int number, const std::string& why) override {
    if (!strangers_.contains(number)) receiver_->on_closed(number, why);
    disconnect(number);
  }

  asio::io_context& context_;
  const TlsKey key_;
  Transport::Receiver* receiver_ = nullptr;
  BufferPool pool_;
  Tcp::acceptor acceptor_{context_};
  Tcp::socket arriving_{context_};
  Tcp::resolver resolver_{context_};
  asio::steady_timer pause_{context_};
  std::map<int, Line> lines_;
  std::set<int> strangers_;  // Accepted, and yet to show that they have the key.
  std::set<int> unflushed_;
  std::uint64_t count_ = 0;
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
