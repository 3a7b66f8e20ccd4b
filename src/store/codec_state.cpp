// Saves and loads a worker's codec state. docs/formats.md has the layout of the records.

#include "core/require.h"
#include "store/store_state.h"
#include "thinwire/codec/encode.h"

namespace thinwire {
namespace {

using kv::KeyEntry;

constexpr std::string_view kMagic = "TWK";
constexpr std::uint8_t kVersion = 1;

// One key's codec state, parsed before any of the store's state is replaced.
struct KeyCodecState {
  StateDict streams;
  std::uint64_t row_calls = 0;
  std::optional<kv::RowResidual> residual;
  kv::DeltaDecoders delta_decoders;
};

void read_key_record(std::span<const std::byte> record, const kv::Partitioning& layout, int rank,
                     KeyCodecState& loaded) {
  ByteReader reader(record, "state of a store's worker");
  reader.expect_format(kMagic, kVersion);
  const auto owner = reader.get<std::int32_t>();
  require(owner == rank, cat("the state is that of rank ", owner, ": load each rank's own"));
  loaded.row_calls = reader.get<std::uint64_t>();
  loaded.residual = kv::RowResidual::read(reader, layout);
  while (!reader.rest().empty()) {
    const auto piece = reader.get<std::uint64_t>();
    if (piece >= layout.pieces) reader.fail("it is for a larger value");
    const DeltaCoder decoder{
        {accumulator_dtype(layout.dtype), layout.shape_of(layout.rows_of({piece, 1}).count), {}},
        reader.get<std::uint64_t>()};
    decode_into(reader.get_bytes(reader.get<std::uint64_t>()), decoder.reference.view());
    loaded.delta_decoders.emplace(piece, decoder);
  }
}

}  // namespace

StateDict ParameterStore::state_dict() const {
  const auto guard = state_->lock();
  StateDict state{state_->group->options.seed};
  for (auto& [key, stored] : state_->entries) {
    KeyEntry& entry = stored;
    entry.roll_back_if_dropped();
    state.streams.merge(entry.streams.state_dict().streams);
    ByteWriter record;
    record.put_bytes(bytes_of(kMagic))
        .put(kVersion)
        .put<std::int32_t>(state_->rank)
        .put(entry.row_call_count());
    entry.residual.write(record);
    const auto group_guard = state_->group->lock();
    state_->group->run_on_loop([&] {
      for (const auto& [piece, decoder] : *entry.delta_decoders) {
        const std::vector<std::byte> values = encode(decoder.reference.view(), {});
        record.put<std::uint64_t>(piece)
            .put(decoder.count)
            .put<std::uint64_t>(values.size())
            .put_bytes(values);
      }
    });
    state.streams[key] = record.take();
  }
  return state;
}

void ParameterStore::load_state_dict(const StateDict& state) {
  const auto guard = state_->lock();
  std::map<std::string, KeyCodecState> by_key;
  for (const auto& [name, record] : state.streams) {
    const bool is_key_record = state_->entries.contains(name);
    const std::string key = is_key_record ? name : name.substr(0, name.rfind(" piece "));
    require(state_->entries.contains(key),
            cat("the store has no key ", printable(key), ": init or load it first"));
    if (is_key_record)
      read_key_record(record, state_->entries.at(key).layout, state_->rank, by_key[key]);
    if (!is_key_record) by_key[key].streams.streams[name] = record;
  }
  std::map<std::string, Streams> streams;
  for (auto& [key, entry] : state_->entries) {
    require(entry.idle(), "wait for running operations before replacing their state");
    by_key[key].streams.seed = state.seed;
    streams.try_emplace(key, 0, state_->rank, *state_->options.workers)
        .first->second.load_state_dict(by_key[key].streams);
  }
  for (auto& [key, entry] : state_->entries) {
    KeyCodecState& loaded = by_key[key];
    entry.streams = streams.at(key);
    entry.large_residual = true;  // The next push checks the loaded residuals.
    entry.row_calls = loaded.row_calls;
    entry.row_calls_in_flight.clear();
    entry.residual = loaded.residual.value_or(kv::RowResidual(entry.layout.row_length));
    entry.delta_decoders = std::make_shared<kv::DeltaDecoders>(std::move(loaded.delta_decoders));
    entry.rollback = nullptr;
    entry.last_delta_pull.reset();
  }
}

}  // namespace thinwire
