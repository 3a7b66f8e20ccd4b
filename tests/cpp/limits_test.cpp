// A peer that exceeds a limit of docs/formats.md must be refused, without a large allocation.

#include "socket_pair.h"  // Before any of Asio.

#include <sys/resource.h>

#include <fstream>

#include "codec/envelope.h"
#include "swarm/rpc_endpoint.h"
#include "swarm_support.h"

namespace thinwire::test {
namespace {

#ifdef THINWIRE_SANITIZED
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

// Caps the address space, so that a large allocation fails. CTest caps the time.
class Limits : public testing::Test {
 protected:
  static constexpr rlim_t kHeadroomBytes = rlim_t{512} << 20;

  void SetUp() override {
    ::getrlimit(RLIMIT_AS, &before_);
    // The sanitizers hold on to freed memory, and need memory for their reports.
    if (kSanitized) return;
    rlim_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const rlimit capped{pages * ::getpagesize() + kHeadroomBytes, before_.rlim_max};
    ASSERT_EQ(::setrlimit(RLIMIT_AS, &capped), 0);
  }
  void TearDown() override { ::setrlimit(RLIMIT_AS, &before_); }

 private:
  rlimit before_{};
};

TEST_F(Limits, AFrameIsRefusedByItsHeader) {
  for (const std::uint32_t size : {std::uint32_t{Frame::kMaxSize + 1}, UINT32_MAX}) {
    SocketPair pair;
    const Inbox inbox(pair);
    pair.write(ByteWriter().put(size).put<std::uint32_t>(0).bytes());
    EXPECT_CONTAINS(inbox.closed, "beyond the limit of 16 MiB");
  }
}

TEST_F(Limits, AnEncodedTensorIsRefusedByItsShape) {
  const auto error_for = [](const Shape& shape) {
    return message_of<DecodeError>([&] { inspect(Envelope{{.shape = shape}}.header()); });
  };
  EXPECT_CONTAINS(error_for(Shape(kMaxAxes + 1, 1)), "32 dimensions");
  EXPECT_CONTAINS(error_for({1 << 30, 1 << 30}), "too large");
  EXPECT_CONTAINS(error_for({1 << 20, 1 << 20}), "0 bytes cannot be");
}

TEST_F(Limits, AGroupIsRefusedByItsSize) {
  const auto join = [] { connect_tcp({.rank = 0, .size = INT32_MAX}, 1s); };
  EXPECT_CONTAINS(message_of<std::invalid_argument>(join), "the limit is 4096");
}

TEST_F(Limits, AStoreRefusesAKeyThatDoesNotFitAndGoesOn) {
  std::vector<Group> groups = local_groups(1);
  ParameterStore store(groups[0]);
  const auto init = [&](std::int64_t count) {
    store.wait(store.init_normal_async("table", DType::kFloat32, {count}, 1));
  };
  for (const std::int64_t count :
       {std::int64_t{1} << (kSanitized ? 40 : 30), std::int64_t{kMaxValues}})
    EXPECT_CONTAINS(message_of<Error>([&] { init(count); }), "no room for its part of key 'table'");
  init(1000);
}

struct Fetch : p2p::Empty {
  static constexpr p2p::Method kMethod = p2p::Method::kChunk;
  using Response = p2p::Empty;
};

struct RpcPeer {
  explicit RpcPeer(Uplink uplink)
      : context(*uplink.loop, uplink.seed, /*heartbeat_timeout=*/1h),
        rpc(context, std::move(uplink.network), {}) {
    context.contact.address = uplink.address;
  }

  p2p::PeerContext context;
  p2p::RpcEndpoint rpc;
};

TEST_F(Limits, ASwarmPeerRefusesAConnectionOverTheLimitAndKeepsTheOthers) {
  SimulatedSwarm swarm;
  const RpcPeer host(swarm.internet.add_host());
  std::deque<RpcPeer> clients;
  std::map<std::string, std::size_t> outcomes;
  for (std::size_t i = 0; i < p2p::ConnectionPool::kMaxConnections + 1; ++i) {
    if (i % 16 == 0) clients.emplace_back(swarm.internet.add_host());
    clients.back().rpc.connections().probe(
        host.context.contact.address,
        [&](const auto&, const std::string& why) { ++outcomes[why]; });
  }
  swarm.loop->run_for(1s);
  EXPECT_EQ(outcomes,
            (decltype(outcomes){{"", 16384}, {"it has its limit of 16384 connections", 1}}));
  EXPECT_FALSE(clients.back().rpc.lost(host.context.id()));
}

TEST_F(Limits, ASwarmPeerDropsAClientThatRequestsMoreThanItReads) {
  SimulatedSwarm swarm;
  RpcPeer host(swarm.internet.add_host());
  RpcPeer greedy(swarm.internet.add_host({.bytes_per_second = 1e6}));
  host.rpc.serve<Fetch>([](Fetch, const Buffer&, const p2p::ResponderTo<Fetch>& respond) {
    respond({}, Buffer::of_size(4 << 20));
  });
  int failures = 0;
  for (int i = 0; i < 1000; ++i) {  // The replies would total 4 GiB.
    greedy.rpc.call(host.context.contact, Fetch(),
                    [&](const p2p::ReplyTo<Fetch>& reply) { failures += reply.lost ? 1 : 0; });
  }
  swarm.loop->run_for(1s);
  EXPECT_TRUE(host.rpc.lost(greedy.context.id()));
  EXPECT_EQ(failures, 1000);
}

}  // namespace
}  // namespace thinwire::test
