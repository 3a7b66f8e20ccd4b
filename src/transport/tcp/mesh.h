#pragma once

#include <unistd.h>

#include <utility>
#include <vector>

#include "thinwire/transport/tcp.h"
#include "transport/tcp/tls.h"

namespace thinwire::tcp {

/// A connected socket on its way from one event loop to another.
class Socket {
 public:
  Socket() = default;
  Socket(int descriptor, bool is_v6, std::unique_ptr<Tls> tls)
      : tls(std::move(tls)), descriptor_(descriptor), is_v6_(is_v6) {}
  Socket(Socket&& other) noexcept : Socket(other.release(), other.is_v6_, std::move(other.tls)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(tls, other.tls);
    std::swap(descriptor_, other.descriptor_);
    std::swap(is_v6_, other.is_v6_);
    return *this;
  }
  ~Socket() {
    if (is_open()) ::close(descriptor_);
  }

  bool is_open() const { return descriptor_ >= 0; }
  bool is_v6() const { return is_v6_; }
  int release() { return std::exchange(descriptor_, -1); }

  std::unique_ptr<Tls> tls;  ///< Null without a secret.

 private:
  int descriptor_ = -1;
  bool is_v6_ = false;
};

/// By rank: an authenticated socket to each other one, and what each said of itself.
struct Connections {
  std::vector<Socket> sockets;
  std::vector<std::string> cards;
};

/// Works on the calling thread. `card` has at most 400 bytes.
Connections connect_mesh(const Rendezvous& rendezvous, const std::string& card, Duration timeout);

/// Gives `endpoint` an event loop, and a transport over these sockets.
void install(Endpoint& endpoint, std::vector<Socket> sockets);

}  // namespace thinwire::tcp
