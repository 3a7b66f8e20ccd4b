// Tests of codec policies, and of splitting encoded tensors into chunks.

#include "support.h"

namespace thinwire::test {
namespace {

TEST(Policy, NestsBySizeRoleAndName) {
  const Policy named = per_tensor({{"emb*", "topk"}, {"embedding", "int4"}}, "uniform8");
  const Policy policy = by_role({{Role::kGradient, by_size(1000, "fp16", named)}});
  const auto chosen = [&](std::int64_t count, const char* key, Role role = Role::kGradient) {
    return policy.choose({.shape = {count}, .key = key, .role = role}).name();
  };
  EXPECT_EQ(chosen(999, "w"), "fp16");
  EXPECT_EQ(chosen(1000, "w"), "uniform8");
  EXPECT_EQ(chosen(1000, "embed"), "topk");
  EXPECT_EQ(chosen(1000, "embedding"), "int4");
  EXPECT_EQ(chosen(1000, "w", Role::kParameter), "none");
}

TEST(Policy, RejectsATensorWithNoEntry) {
  const TensorInfo info{.key = "w", .position = 1};
  for (const Policy& policy : {per_tensor({{"v", "int8"}}), per_position({"int8"})}) {
    EXPECT_CONTAINS(message_of<std::invalid_argument>([&] { policy.choose(info); }), "1, 'w'");
  }
}

TEST(Policy, CallsTheObserverOncePerEncode) {
  std::vector<std::string> observed;
  const Policy custom = [](const TensorInfo& info) { return info.count() > 5 ? "fp16" : "none"; };
  const Policy policy = by_role({}, observe(custom, [&](const TensorInfo&, const Codec& codec) {
                                  observed.push_back(codec.name());
                                }));
  const Floats six = normal(6, 0);
  const Floats five = normal(5, 0);
  EXPECT_EQ(encoded_size(DType::kFloat32, {6}, policy), encode(six, "fp16").size());
  EXPECT_EQ(encode(six, policy), encode(six, "fp16"));
  EXPECT_EQ(Encoder(policy).encode(five), encode(five, "none"));
  EXPECT_EQ(hivemind::dumps(six, policy), hivemind::dumps(six, "fp16"));
  EXPECT_EQ(observed, (std::vector<std::string>{"fp16", "none", "fp16"}));
}

TEST(Policy, ChoosesForEachTensorOfACollective) {
  const auto run = [](const Policy& first, const Policy& second) {
    Simulation job(3);
    auto a = job.data(3000, 1);
    auto b = job.data(3000, 2);
    job.run([&](Group& group) {
      return group.all_reduce_async({{a[group.rank()], first}, {b[group.rank()], second}});
    });
    return std::pair(a, b);
  };
  const Policy policy = per_position({"int4", "blockwise8"});
  EXPECT_EQ(run(policy, policy), run("int4", "blockwise8"));
}

TEST(Chunks, JoinerDetectsSwappedChunks) {
  const Floats values = normal(1000, 0);
  const auto data = encode(values, "lossless");
  auto chunks = split_chunks(data, 999);
  ASSERT_EQ(chunks.size(), 4);
  ChunkJoiner joiner;
  for (int i = 0; i < 3; ++i) EXPECT_FALSE(joiner.add(chunks[i]));
  EXPECT_EQ(joiner.add(chunks[3]), data);
  for (const int i : {0, 2, 1}) joiner.add(chunks[i]);
  EXPECT_THROW(joiner.add(chunks[3]), DecodeError);
}

}  // namespace
}  // namespace thinwire::test
