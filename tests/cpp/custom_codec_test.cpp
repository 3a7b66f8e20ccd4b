// A codec that the program registers, alone and in simulated collectives.

#include <gmock/gmock.h>

#include "support.h"

namespace thinwire::test {
namespace {

constexpr float kPoison = 1024;

// Sends the values as they are, masked with the seed, so that a wrong seed spoils them.
class Masked final : public CustomCodec {
 public:
  std::size_t encoded_size(std::size_t count) const override { return 4 * count; }

  void encode(std::span<const float> values, std::uint64_t seed,
              std::span<std::byte> out) const override {
    if (values.back() == kPoison) throw std::invalid_argument("poison");
    mask(std::as_bytes(values), seed, out);
  }

  void decode(std::span<const std::byte> data, std::uint64_t seed,
              std::span<float> out) const override {
    mask(data, seed, std::as_writable_bytes(out));
  }

 private:
  static void mask(std::span<const std::byte> in, std::uint64_t seed, std::span<std::byte> out) {
    for (std::size_t i = 0; i < in.size(); ++i)
      out[i] = in[i] ^ static_cast<std::byte>(seed >> (i % 8 * 8));
  }
};

class CustomCodecs : public testing::Test {
 protected:
  static void SetUpTestSuite() { register_codec("masked", std::make_shared<Masked>()); }

  static std::vector<Floats> inputs() {
    return {normal(5001, 0), normal(5001, 1), normal(5001, 2)};
  }

  static void all_reduce(std::vector<Floats>& data, const Codec& codec) {
    Simulation job(3, {.chunk_bytes = 4096});
    job.run([&](Group& group) {
      return group.all_reduce_async({{data[group.rank()], codec, "w"}});
    });
  }
};

TEST_F(CustomCodecs, AnExactCodecGivesTheExactSumInSmallChunks) {
  std::vector<Floats> exact = inputs();
  all_reduce(exact, "none");
  for (const char* codec : {"masked", "masked:block=256", "masked:block=512+ef:bits=8"}) {
    std::vector<Floats> data = inputs();
    all_reduce(data, codec);
    EXPECT_EQ(data, exact) << codec;
  }
}

TEST_F(CustomCodecs, AnExceptionBecomesACodecErrorAndKeepsTheState) {
  Encoder encoder("masked:block=256+ef");
  Floats x = normal(1000, 0);
  encoder.encode(x);
  const StateDict before = encoder.state_dict();
  x.back() = kPoison;
  EXPECT_THAT([&] { encoder.encode(x); },
              testing::ThrowsMessage<CodecError>("the codec 'masked' failed to encode: poison"));
  EXPECT_EQ(encoder.state_dict().streams, before.streams);
}

}  // namespace
}  // namespace thinwire::test
