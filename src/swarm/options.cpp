// Checks the options of a swarm and of a round, and opens the network that the options describe.

#include <algorithm>
#include <cmath>

#include "core/require.h"
#include "core/text.h"
#include "swarm/options.h"
#include "thinwire/transport/secret.h"
#include "transport/tcp/address.h"

namespace thinwire {
namespace {

bool is_valid_timeout(Duration time) {
  return time > Duration() && time <= GroupOptions::kLongestTimeout;
}

tcp::Address parse_with_port(const std::string& text, const char* what) {
  tcp::Address address = tcp::Address::parse(text, what);
  require(address.port != 0, cat(what, " must be HOST:PORT, not '", printable(text), "'"));
  return address;
}

}  // namespace

void p2p::check_name(std::string_view name, const char* what) {
  require(name.size() <= Swarm::kMaxName, cat(what, " has at most ", Swarm::kMaxName, " bytes"));
}

bool p2p::only_dials(const SwarmOptions& options) {
  return options.kind == PeerKind::kClient || options.kind == PeerKind::kObserver;
}

void SwarmOptions::check() const {
  for (const std::string& peer : peers) parse_with_port(peer, "a peer's address");
  if (announce) parse_with_port(*announce, "the address to announce");
  p2p::check_name(label, "a label");
  require(!bytes_per_second || (std::isfinite(*bytes_per_second) && *bytes_per_second >= 0),
          "bytes_per_second must be a finite number, from 0 up");
  require(connections.value_or(1) >= 1 && connections.value_or(1) <= kMaxConnections,
          cat("connections goes from 1 to ", kMaxConnections));
  require(is_valid_timeout(timeout), "a time limit must be positive");
  require(heartbeat_timeout >= std::chrono::milliseconds(100) &&
              heartbeat_timeout <= std::chrono::hours(1),
          "heartbeat_timeout goes from 0.1 s to an hour");
  if (!p2p::only_dials(*this)) return;
  require(!peers.empty(),
          "a peer that only dials out needs one to dial. Start that with `thinwire peer`");
  require(!listen && !announce, "a peer that only dials out cannot listen");
}

void RoundOptions::check() const {
  p2p::check_name(key, "a key");
  const auto is_valid_size = [](std::size_t size) { return size >= 1 && size <= kMaxGroupSize; };
  require(weight >= 0 && weight <= 1e100, "the weight must be a finite number from 0 up");
  require(alpha > 0 && alpha <= 1, "alpha must be above 0, and at most 1");
  require(is_valid_size(group_size.value_or(1)) && is_valid_size(min_group_size) &&
              is_valid_size(quorum),
          cat("group_size, min_group_size and quorum go from 1 to ", kMaxGroupSize));
  require(quorum <= group_size.value_or(quorum), "the quorum is larger than group_size");
  require(is_valid_timeout(matchmaking_time) && is_valid_timeout(timeout),
          "a time limit must be positive");
  require(part_bytes >= 1 && part_bytes <= kMaxPartBytes,
          cat("part_bytes goes from 1 to ", kMaxPartBytes));
  require(note.size() <= kMaxNote, cat("a note has at most ", kMaxNote, " bytes"));
  require(!version || std::isfinite(version->work), "a version's work must be finite");
}

Uplink Swarm::open(const std::string& run_name, const SwarmOptions& options) {
  options.check();
  require(!run_name.empty(), "a run needs a name");
  p2p::check_name(run_name, "a run's name");
  const auto secret = find_secret(options.secret);
  require(secret.has_value(),
          "a swarm needs a secret: make one with `thinwire secret`, and give every peer that, or "
          "set THINWIRE_SECRET to it");

  TlsNetworkOptions network{*secret, cat("swarm ", run_name), options.listen};
  const auto remote_peer = std::ranges::find_if(options.peers, [](const std::string& peer) {
    return !tcp::is_loopback(parse_with_port(peer, "").host);
  });
  if (remote_peer != options.peers.end()) network.toward = *remote_peer;
  if (!network.listen && !p2p::only_dials(options)) {
    const bool over_v6 = network.toward.starts_with('[');
    network.listen = network.toward.empty() ? "127.0.0.1" : over_v6 ? "::" : "0.0.0.0";
  }
  require(!options.announce || options.listen, "an address to announce needs a port to listen on");
  return open_tls_network(network);
}

}  // namespace thinwire
