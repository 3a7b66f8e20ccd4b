// What a worker's codecs remember, as records. docs/formats.md has their layout.

#include "core/require.h"
#include "store/store_state.h"
#include "thinwire/codec/encode.h"

namespace thinwire {
namespace {

using kv::Entry;

constexpr std::string_view kMagic = "TWK";
constexpr std::uint8_t kVersion = 1;

struct Loaded {
  StateDict streams;
  std::uint64_t row_calls = 0;
  std::optional<kv::RowResidual> residual;
  kv::Copies copies;
};

void read_stream_state(std::span<const std::byte> record, const kv::Cuts& cuts, int rank,
                       Loaded& loaded) {
  ByteReader reader(record, "state of a store's worker");
  reader.expect_format(kMagic, kVersion);
  const auto owner = reader.get<std::int32_t>();
  require(owner == rank, cat("the state is that of rank ", owner, ": load each rank's own"));
  loaded.row_calls = reader.get<std::uint64_t>();
  loaded.residual = kv::RowResidual::read(reader, cuts);
  while (!reader.rest().empty()) {
    const auto piece = reader.get<std::uint64_t>();
    if (piece >= cuts.pieces) reader.fail("it is for a larger value");
    const DeltaCoder copy{{wide(cuts.dtype), cuts.shape_of(cuts.rows_of({piece, 1}).count), {}},
                          reader.get<std::uint64_t>()};
    decode_into(reader.get_bytes(reader.get<std::uint64_t>()), copy.reference.view());
    loaded.copies.emplace(piece, copy);
  }
}

}  // namespace

StateDict ParameterStore::state_dict() const {
  const auto held = state_->lock();
  StateDict state{state_->group->options.seed};
  for (auto& [key, own] : state_->entries) {
    Entry& entry = own;
    entry.settle();
    state.streams.merge(entry.streams.state_dict().streams);
    ByteWriter record;
    record.put_bytes(bytes_of(kMagic))
        .put(kVersion)
        .put<std::int32_t>(state_->rank)
        .put(entry.settled_row_calls());
    entry.residual.write(record);
    const auto group_held = state_->group->lock();
    state_->group->run_on_loop([&] {
      for (const auto& [piece, copy] : *entry.copies) {
        const std::vector<std::byte> values = encode(copy.reference.view(), {});
        record.put<std::uint64_t>(piece)
            .put(copy.count)
            .put<std::uint64_t>(values.size())
            .put_bytes(values);
      }
    });
    state.streams[key] = record.take();
  }
  return state;
}

void ParameterStore::load_state_dict(const StateDict& state) {
  const auto held = state_->lock();
  std::map<std::string, Loaded> all;
  for (const auto& [name, record] : state.streams) {
    const bool whole = state_->entries.contains(name);
    const std::string key = whole ? name : name.substr(0, name.rfind(" piece "));
    require(state_->entries.contains(key),
            cat("the store has no key ", printable(key), ": init or load it first"));
    if (whole) read_stream_state(record, state_->entries.at(key).cuts, state_->rank, all[key]);
    if (!whole) all[key].streams.streams[name] = record;
  }
  std::map<std::string, Streams> streams;
  for (auto& [key, entry] : state_->entries) {
    require(entry.idle(), "wait for running operations before replacing their state");
    all[key].streams.seed = state.seed;
    streams.try_emplace(key, 0, state_->rank, *state_->options.workers)
        .first->second.load_state_dict(all[key].streams);
  }
  for (auto& [key, entry] : state_->entries) {
    Loaded& loaded = all[key];
    entry.streams = streams.at(key);
    entry.large_residual = true;  // The next push checks.
    entry.row_calls = loaded.row_calls;
    entry.unsettled_row_calls.clear();
    entry.residual = loaded.residual.value_or(kv::RowResidual(entry.cuts.row_length));
    entry.copies = std::make_shared<kv::Copies>(std::move(loaded.copies));
    entry.undo = nullptr;
    entry.last_difference.reset();
  }
}

}  // namespace thinwire
