// Tests of `TensorView`: strides, dtypes, overlap and invalid arguments.

#include <numeric>

#include "support.h"

namespace thinwire::test {
namespace {

TEST(TensorView, ReadsAndWritesThroughStrides) {
  Floats memory(12);
  std::iota(memory.begin(), memory.end(), 0.0F);
  const TensorView transposed_and_flipped(&memory[8], DType::kFloat32, {4, 3}, {1, -4});
  EXPECT_FALSE(transposed_and_flipped.contiguous());

  Floats packed(5);
  transposed_and_flipped.read(2, 5, reinterpret_cast<std::byte*>(packed.data()));
  EXPECT_EQ(packed, (Floats{0, 9, 5, 1, 10}));

  packed = {-1, -2};
  transposed_and_flipped.write(10, 2, reinterpret_cast<std::byte*>(packed.data()));
  EXPECT_EQ(memory, (Floats{0, 1, 2, -2, 4, 5, 6, -1, 8, 9, 10, 11}));
}

TEST(TensorView, TakesItsDTypeFromARange) {
  const std::vector<std::int16_t> shorts(3);
  std::vector<std::uint64_t> longs(2);
  EXPECT_EQ(TensorView(shorts).dtype(), DType::kInt16);
  EXPECT_EQ(TensorView(longs).dtype(), DType::kUInt64);
  EXPECT_THROW(TensorView(shorts).check_writable(), std::invalid_argument);
}

TEST(TensorView, DetectsOverlap) {
  Floats memory(10);
  const TensorView backwards(&memory[4], DType::kFloat32, {5}, {-1});
  EXPECT_TRUE(backwards.overlaps(std::span(memory).first(1)));
  EXPECT_FALSE(backwards.overlaps(std::span(memory).subspan(5)));
}

TEST(TensorView, RejectsInvalidShapesAndStrides) {
  float value = 0;
  EXPECT_THROW(TensorView(&value, DType::kFloat32, {-1}), std::invalid_argument);
  EXPECT_THROW(TensorView(&value, DType::kFloat32, {0, 1LL << 40, 1LL << 40}),
               std::invalid_argument);
  EXPECT_THROW(TensorView(&value, DType::kFloat32, {1, 1}, {1}), std::invalid_argument);
  EXPECT_THROW(TensorView(&value, DType::kFloat32, {3}, {0}).check_writable(),
               std::invalid_argument);
}

}  // namespace
}  // namespace thinwire::test
