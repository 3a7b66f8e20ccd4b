// Past each limit of docs/limits.md that a peer can reach comes a refusal, and no great allocation.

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

// CTest caps the time.
class Limits : public testing::Test {
 protected:
  static constexpr rlim_t kRoom = rlim_t{512} << 20;

  void SetUp() override {
    ::getrlimit(RLIMIT_AS, &before_);
    if (kSanitized) return;  // They hold on to freed memory, and need room to report.
    rlim_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const rlimit capped{pages * ::getpagesize() + kRoom, before_.rlim_max};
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
  const auto refusal = [](const Shape& shape) {
    return message_of<DecodeError>([&] { inspect(Envelope{{.shape = shape}}.header()); });
  };
  EXPECT_CONTAINS(refusal(Shape(kMaxAxes + 1, 1)), "32 axes");
  EXPECT_CONTAINS(refusal({1 << 30, 1 << 30}), "too large");
  EXPECT_CONTAINS(refusal({1 << 20, 1 << 20}), "0 bytes cannot be");
}

TEST_F(Limits, AGroupIsRefusedByItsSize) {
  const auto join = [] { connect_tcp({.rank = 0, .size = INT32_MAX}, 1s); };
  EXPECT_CONTAINS(message_of<std::invalid_argument>(join), "the limit is 4096");
}

TEST_F(Limits, AStoreRefusesAKeyThatDoesNotFitAndGoesOn) {
  std::vector<Group> alone = local_groups(1);
  ParameterStore store(alone[0]);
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

struct Caller {
  explicit Caller(Uplink uplink)
      : self(*uplink.loop, uplink.seed, /*patience=*/1h),
        calls(self, std::move(uplink.network), {}) {
    self.contact.address = uplink.address;
  }

  p2p::PeerContext self;
  p2p::RpcEndpoint calls;
};

TEST_F(Limits, ASwarmsPeerRefusesOneConnectionTooManyAndKeepsTheOthers) {
  SimulatedSwarm world;
  const Caller host(world.internet.add_host());
  std::deque<Caller> crowd;
  std::map<std::string, std::size_t> outcomes;
  for (std::size_t i = 0; i < p2p::ConnectionPool::kMaxConnections + 1; ++i) {
    if (i % 16 == 0) crowd.emplace_back(world.internet.add_host());
    crowd.back().calls.connections().probe(
        host.self.contact.address, [&](const auto&, const std::string& why) { ++outcomes[why]; });
  }
  world.loop->run_for(1s);
  EXPECT_EQ(outcomes,
            (decltype(outcomes){{"", 16384}, {"it has its limit of 16384 connections", 1}}));
  EXPECT_FALSE(crowd.back().calls.lost(host.self.id()));
}

TEST_F(Limits, ASwarmsPeerDropsOneThatAsksForMoreThanItReads) {
  SimulatedSwarm world;
  Caller host(world.internet.add_host());
  Caller greedy(world.internet.add_host({.bytes_per_second = 1e6}));
  host.calls.serve<Fetch>([](Fetch, const Buffer&, const p2p::ResponderTo<Fetch>& respond) {
    respond({}, Buffer::of_size(4 << 20));
  });
  int failures = 0;
  for (int i = 0; i < 1000; ++i) {  // That would be 4 GiB.
    greedy.calls.call(host.self.contact, Fetch(),
                      [&](const p2p::ReplyTo<Fetch>& reply) { failures += reply.lost ? 1 : 0; });
  }
  world.loop->run_for(1s);
  EXPECT_TRUE(host.calls.lost(greedy.self.id()));
  EXPECT_EQ(failures, 1000);
}

}  // namespace
}  // namespace thinwire::test
