#include "codec/stream_state.h"

#include <cmath>

#include "core/bytes.h"

namespace thinwire {
namespace {

constexpr std::string_view kMagic = "TWS";
constexpr std::uint8_t kVersion = 1;

std::shared_ptr<Residual> read_residual(ByteReader& reader) {
  const auto count = reader.get<std::uint64_t>();
  const auto bits = reader.get<std::uint64_t>();
  if (bits != 32 && bits != 16 && bits != 8) reader.fail("its residual has not 32, 16 or 8 bits");
  if (count > kMaxValues) reader.fail("its residual has the wrong length");
  if (count == 0) return nullptr;
  const auto values = reader.get_bytes(Residual::size_of(count, static_cast<int>(bits)));
  auto residual = std::make_shared<Residual>(count, bits);
  std::memcpy(residual->bytes().data(), values.data(), values.size());
  if (!residual->is_finite()) reader.fail("its residual is not finite");
  return residual;
}

void read_factor(ByteReader& reader, StreamState& state) {
  state.matrix = reader.get<low_rank::MatrixShape>();
  const std::size_t columns = state.matrix.columns;
  const std::size_t values = reader.rest().size() / sizeof(float);
  if (columns == 0 || values == 0 || values % columns != 0 || values / columns >= columns) {
    reader.fail("its factor has the wrong length");
  }
  auto qt = std::make_shared<low_rank::Matrix>(values / columns, columns);
  for (std::size_t k = 0; k < qt->rows(); ++k) {
    const auto row = std::as_writable_bytes(qt->row(k));
    std::memcpy(row.data(), reader.get_bytes(row.size()).data(), row.size());
  }
  if (!is_finite(*qt)) reader.fail("its factor is not finite");
  state.qt = std::move(qt);
}

}  // namespace

std::vector<std::byte> write_stream_state(const StreamState& state, StateOwner owner) {
  auto residual = Residual::to_device(state.dense_residual(), -1);
  if (!residual) residual = std::make_shared<Residual>(0, 32);
  ByteWriter writer;
  writer.put_bytes(bytes_of(kMagic)).put(kVersion).put(state.loss_scale).put(owner);
  writer.put(state.calls).put(state.age).put<std::uint64_t>(residual->count());
  writer.put<std::uint64_t>(residual->bits()).put_bytes(residual->bytes());
  if (state.qt) {
    writer.put(state.matrix);
    for (std::size_t k = 0; k < state.qt->rows(); ++k) {
      writer.put_bytes(std::as_bytes(state.qt->row(k)));
    }
  }
  return writer.take();
}

std::pair<StreamState, StateOwner> read_stream_state(std::span<const std::byte> bytes) {
  ByteReader reader(bytes, "codec state");
  reader.expect_format(kMagic, kVersion);
  StreamState state;
  state.loss_scale = reader.get<float>();
  if (!std::isfinite(state.loss_scale) || state.loss_scale <= 0) {
    reader.fail("its loss scale is not a positive number");
  }
  const auto owner = reader.get<StateOwner>();
  state.calls = reader.get<std::uint64_t>();
  state.age = reader.get<std::uint64_t>();
  state.residual = read_residual(reader);
  if (!reader.rest().empty()) read_factor(reader, state);
  if (!reader.rest().empty()) reader.fail("it is too long");
  return {state, owner};
}

}  // namespace thinwire
