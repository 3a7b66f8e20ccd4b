// Saves and loads checkpoints. One worker streams the pieces between the servers and a file, so
// servers need no disk, and their number does not matter. docs/formats.md has the layout.

#include "core/maps.h"
#include "core/require.h"
#include "core/shared_error.h"
#include "store/atomic_file.h"
#include "store/store_state.h"

namespace thinwire {
namespace {

using kv::Partitioning;
using kv::StateInfo;

constexpr std::string_view kMagic = "TWC";
constexpr std::uint8_t kVersion = 1;

// Whether `text` is a valid `StoreKey::text`.
bool is_key(const std::string& text) {
  if (const auto number = parse_integer(text)) return cat(*number) == text;
  try {
    return text.size() >= 2 && StoreKey(text.substr(1, text.size() - 2)).text == text;
  } catch (const std::invalid_argument&) {
    return false;
  }
}

// A checkpoint's table of contents: the optimizers, and each key's dtype and shape.
struct Index {
  static Index read(std::span<const std::byte> bytes) {
    ByteReader reader(bytes, "checkpoint");
    Index index{get<kv::Optimizers>(reader)};
    while (!reader.rest().empty()) {
      const std::string key(reader.get_text());
      if (!is_key(key)) reader.fail("a key is neither a number nor a name");
      index.keys.emplace(key, kv::get_partitioning(reader));
    }
    return index;
  }

  std::vector<std::byte> bytes() const {
    ByteWriter writer;
    put(writer, optimizers);
    for (const auto& [key, layout] : keys) kv::put_partitioning(writer.put_text(key), layout);
    return writer.take();
  }

  kv::Optimizers optimizers;
  std::map<std::string, Partitioning> keys;
};

Buffer read_bytes(kv::ChecksumFileReader& file, std::uint64_t size) {
  file.require(size);
  Buffer bytes = RpcService::allocate(size);
  file.read({bytes.data(), size});
  return bytes;
}

Index read_index(kv::ChecksumFileReader& file) {
  const Buffer header = read_bytes(file, 8);
  ByteReader reader(header.bytes(), "checkpoint");
  reader.expect_format(kMagic, kVersion);
  const auto size = reader.get<std::uint32_t>();
  if (size >= Frame::kMaxSize) reader.fail("it has too many keys");
  return Index::read(read_bytes(file, size).bytes());
}

std::pair<StateInfo, Buffer> read_piece(kv::ChecksumFileReader& file, const Partitioning& layout,
                                        std::size_t piece) {
  const auto state_info = load<StateInfo>(read_bytes(file, sizeof(StateInfo)).data());
  const std::size_t size = (state_info.state_count + 1) * array_size(layout, piece);
  if (!state_info.fits(array_size(layout, piece), size, kv::Contents::kAll))
    throw DecodeError("invalid checkpoint: it is damaged");
  return {state_info, read_bytes(file, size)};
}

// Checks the whole file before anything changes, and leaves the reader at the first piece.
Index validate(kv::ChecksumFileReader& file, const std::map<std::string, Partitioning>& existing) {
  const Index index = read_index(file);
  for (const auto& [key, layout] : index.keys) {
    for (std::size_t piece = 0; piece < layout.pieces; ++piece) read_piece(file, layout, piece);
  }
  file.verify();
  for (const auto& [key, optimizer] : index.optimizers) optimizer.completed();
  for (const auto& [key, layout] : index.keys) {
    const auto found = existing.find(key);
    if (found == existing.end() || found->second.describe() == layout.describe()) continue;
    throw std::invalid_argument(cat("key ", printable(key), " is ", found->second.describe(),
                                    " in the store, and ", layout.describe(),
                                    " in the checkpoint"));
  }
  return read_index(file);
}

// How worker 0's part of a load has ended. The result or the error follows this status.
enum class LoadStatus : std::uint8_t { kOk, kDamaged, kInvalidArgument, kPeerLost, kOtherError };

// Runs `work`, and serializes its result or its error for the other workers.
template <class Work>
Buffer capture_outcome(Work work) {
  ByteWriter writer;
  try {
    const std::vector<std::byte> bytes = work();
    writer.put(LoadStatus::kOk).put_bytes(bytes);
  } catch (const DecodeError& error) {
    writer.put(LoadStatus::kDamaged).put_text(error.what());
  } catch (const std::invalid_argument& error) {
    writer.put(LoadStatus::kInvalidArgument).put_text(error.what());
  } catch (const PeerLostError&) {
    put_error(writer.put(LoadStatus::kPeerLost), std::current_exception(), /*rank=*/0);
  } catch (const Error& error) {
    writer.put(LoadStatus::kOtherError).put_text(error.what());
  }
  return kv::make_payload(writer.bytes());
}

// Returns the result that `capture_outcome` serialized, or throws the error.
std::span<const std::byte> unpack_outcome(const Buffer& outcome) {
  ByteReader reader(outcome.bytes(), "outcome of loading a checkpoint");
  const auto kind = reader.get<LoadStatus>();
  if (kind == LoadStatus::kOk) return reader.rest();
  if (kind == LoadStatus::kPeerLost) std::rethrow_exception(get_error(reader));
  const std::string message = printable(reader.get_text());
  if (kind == LoadStatus::kDamaged) throw DecodeError(message);
  require(kind != LoadStatus::kInvalidArgument, message);
  throw Error(message);
}

}  // namespace

void ParameterStore::save(const std::string& path, const Waiter& waiter) {
  const Waiter wait_for = state_->waiter_or_default(waiter);
  kv::AtomicFileWriter file(path);
  const auto optimizers = std::make_shared<kv::Optimizers>();
  Index index;
  auto guard = state_->lock();
  for (const auto& [key, entry] : state_->entries) index.keys.emplace(key, entry.layout);
  const Future fetched = state_->request_optimizers({}, /*is_partial=*/true, optimizers);
  guard.unlock();
  wait_for(fetched);
  index.optimizers = *optimizers;
  const std::vector<std::byte> bytes = index.bytes();
  file.write(
      ByteWriter().put_bytes(bytes_of(kMagic)).put(kVersion).put_text(text_of(bytes)).bytes());

  state_->read(keys_of(index.keys), kv::Contents::kAll, wait_for,
               [&](const Partitioning& /*layout*/, std::size_t /*piece*/,
                   const StateInfo& state_info, const Buffer& payload) {
                 file.write(serialize(state_info));
                 file.write(payload.bytes());
               });
  file.commit();
}

std::vector<std::string> ParameterStore::load(const std::string& path, const Waiter& waiter) {
  const Waiter wait_for = state_->waiter_or_default(waiter);
  const auto locked = [this](auto work) { return state_->locked(work); };
  // Runs `work` on worker 0, and gives every worker its result or its error.
  const auto run_on_worker0 = [&](const std::string& description, auto work) {
    const Buffer outcome = state_->rank == 0 ? capture_outcome(work) : Buffer();
    const auto received = std::make_shared<Buffer>();
    wait_for(locked([&] { return state_->barrier(description, outcome, received); }));
    const auto bytes = unpack_outcome(*received);
    return std::vector(bytes.begin(), bytes.end());
  };

  std::optional<kv::ChecksumFileReader> file;
  std::map<std::string, Partitioning> existing;
  locked([&] {
    for (const auto& [key, entry] : state_->entries) existing.emplace(key, entry.layout);
  });
  const Index index = Index::read(
      run_on_worker0("load", [&] { return validate(file.emplace(path), existing).bytes(); }));

  const Future declared = locked([&] {
    const kv::Call call = state_->begin_call("init", "");
    for (const auto& [key, layout] : index.keys) {
      if (!existing.contains(key)) state_->add_entry(key, layout, call);
    }
    return call.future();
  });
  run_on_worker0("the end of load", [&] {
    wait_for(declared);
    state_->write(keys_of(index.keys), {}, wait_for,
                  [&](const Partitioning& layout, std::size_t piece) {
                    return read_piece(*file, layout, piece);
                  });
    const auto current_optimizers = std::make_shared<kv::Optimizers>();
    wait_for(locked(
        [&] { return state_->request_optimizers({}, /*is_partial=*/true, current_optimizers); }));
    kv::Optimizers optimizers = index.optimizers;
    for (const auto& [key, layout] : existing) {  // Keys that the file lacks keep their optimizers.
      if (!index.keys.contains(key))
        optimizers[key] = (*current_optimizers)[current_optimizers->contains(key) ? key : ""];
    }
    wait_for(locked([&] { return state_->request_optimizers(optimizers, /*is_partial=*/false); }));
    return std::vector<std::byte>();
  });
  locked([&] {
    for (auto& [key, entry] : state_->entries) entry.last_step.reset();
    // Deltas from the old values would be far too large for a coarse codec.
    for (const auto& [key, layout] : index.keys) {
      state_->entries.at(key).delta_decoders = std::make_shared<kv::DeltaDecoders>();
      state_->entries.at(key).last_delta_pull.reset();
    }
  });
  return keys_of(index.keys);
}

}  // namespace thinwire
