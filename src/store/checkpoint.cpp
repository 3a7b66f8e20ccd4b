// One worker streams the pieces between the servers and a file, so servers need no disk, and their
// number does not matter. docs/formats.md has the layout.

#include "core/require.h"
#include "core/shared_error.h"
#include "store/sealed_file.h"
#include "store/store_state.h"

namespace thinwire {
namespace {

using kv::Cuts;
using kv::Saved;

constexpr std::string_view kMagic = "TWC";
constexpr std::uint8_t kVersion = 1;

bool is_key(const std::string& text) {
  if (const auto number = parse_integer(text)) return cat(*number) == text;
  try {
    return text.size() >= 2 && StoreKey(text.substr(1, text.size() - 2)).text == text;
  } catch (const std::invalid_argument&) {
    return false;
  }
}

struct Index {
  static Index read(std::span<const std::byte> bytes) {
    ByteReader reader(bytes, "checkpoint");
    Index index{get<kv::Optimizers>(reader)};
    while (!reader.rest().empty()) {
      const std::string key(reader.get_text());
      if (!is_key(key)) reader.fail("a key is neither a number nor a name");
      index.keys.emplace(key, kv::get_cuts(reader));
    }
    return index;
  }

  std::vector<std::byte> bytes() const {
    ByteWriter writer;
    put(writer, optimizers);
    for (const auto& [key, cuts] : keys) kv::put_cuts(writer.put_text(key), cuts);
    return writer.take();
  }

  std::vector<std::string> names() const {
    std::vector<std::string> all;
    all.reserve(keys.size());
    for (const auto& [key, cuts] : keys) all.push_back(key);
    return all;
  }

  kv::Optimizers optimizers;
  std::map<std::string, Cuts> keys;
};

Buffer read_bytes(kv::SealedReader& file, std::uint64_t size) {
  file.require(size);
  Buffer bytes = RpcService::allocate(size);
  file.read({bytes.data(), size});
  return bytes;
}

Index read_index(kv::SealedReader& file) {
  const Buffer header = read_bytes(file, 8);
  ByteReader reader(header.bytes(), "checkpoint");
  reader.expect_format(kMagic, kVersion);
  const auto size = reader.get<std::uint32_t>();
  if (size >= Frame::kMaxSize) reader.fail("it has too many keys");
  return Index::read(read_bytes(file, size).bytes());
}

std::pair<Saved, Buffer> read_piece(kv::SealedReader& file, const Cuts& cuts, std::size_t piece) {
  const auto saved = load<Saved>(read_bytes(file, sizeof(Saved)).data());
  const std::size_t size = (saved.states + 1) * array_size(cuts, piece);
  if (!saved.fits(array_size(cuts, piece), size, kv::Contents::kAll))
    throw DecodeError("invalid checkpoint: it is damaged");
  return {saved, read_bytes(file, size)};
}

// All of it, before anything changes.
Index check(kv::SealedReader& file, const std::map<std::string, Cuts>& present) {
  const Index index = read_index(file);
  for (const auto& [key, cuts] : index.keys) {
    for (std::size_t piece = 0; piece < cuts.pieces; ++piece) read_piece(file, cuts, piece);
  }
  file.verify();
  for (const auto& [key, optimizer] : index.optimizers) optimizer.completed();
  for (const auto& [key, cuts] : index.keys) {
    const auto own = present.find(key);
    if (own == present.end() || own->second.describe() == cuts.describe()) continue;
    throw std::invalid_argument(cat("key ", printable(key), " is ", own->second.describe(),
                                    " in the store, and ", cuts.describe(), " in the checkpoint"));
  }
  return read_index(file);
}

// What worker 0 tells the others: one of these, and then the index or a message.
enum class News : std::uint8_t { kIndex, kDamaged, kMistake, kLoss, kTrouble };

template <class Work>
Buffer news_of(Work work) {
  ByteWriter writer;
  try {
    const std::vector<std::byte> bytes = work();
    writer.put(News::kIndex).put_bytes(bytes);
  } catch (const DecodeError& error) {
    writer.put(News::kDamaged).put_text(error.what());
  } catch (const std::invalid_argument& error) {
    writer.put(News::kMistake).put_text(error.what());
  } catch (const PeerLostError&) {
    put_error(writer.put(News::kLoss), std::current_exception(), /*rank=*/0);
  } catch (const Error& error) {
    writer.put(News::kTrouble).put_text(error.what());
  }
  return kv::body_of(writer.bytes());
}

std::span<const std::byte> take_news(const Buffer& news) {
  ByteReader reader(news.bytes(), "news of a checkpoint");
  const auto kind = reader.get<News>();
  if (kind == News::kIndex) return reader.rest();
  if (kind == News::kLoss) std::rethrow_exception(get_error(reader));
  const std::string message = printable(reader.get_text());
  if (kind == News::kDamaged) throw DecodeError(message);
  require(kind != News::kMistake, message);
  throw Error(message);
}

}  // namespace

void ParameterStore::save(const std::string& path, const Waiter& waiter) {
  const Waiter finish = state_->or_wait(waiter);
  kv::SealedWriter file(path);
  const auto optimizers = std::make_shared<kv::Optimizers>();
  Index index;
  auto held = state_->lock();
  for (const auto& [key, entry] : state_->entries) index.keys.emplace(key, entry.cuts);
  const Future asked = state_->optimize({}, /*changes=*/true, optimizers);
  held.unlock();
  finish(asked);
  index.optimizers = *optimizers;
  const std::vector<std::byte> bytes = index.bytes();
  file.write(
      ByteWriter().put_bytes(bytes_of(kMagic)).put(kVersion).put_text(text_of(bytes)).bytes());

  state_->read(
      index.names(), kv::Contents::kAll, finish,
      [&](const Cuts& /*cuts*/, std::size_t /*piece*/, const Saved& saved, const Buffer& body) {
        file.write(serialize(saved));
        file.write(body.bytes());
      });
  file.commit();
}

std::vector<std::string> ParameterStore::load(const std::string& path, const Waiter& waiter) {
  const Waiter finish = state_->or_wait(waiter);
  const auto locked = [this](auto work) { return state_->locked(work); };
  // All workers learn what worker 0's part has come to.
  const auto by_first = [&](const std::string& title, auto work) {
    const Buffer own = state_->rank == 0 ? news_of(work) : Buffer();
    const auto heard = std::make_shared<Buffer>();
    finish(locked([&] { return state_->meet(title, own, heard); }));
    const auto bytes = take_news(*heard);
    return std::vector(bytes.begin(), bytes.end());
  };

  std::optional<kv::SealedReader> file;
  std::map<std::string, Cuts> present;
  locked([&] {
    for (const auto& [key, entry] : state_->entries) present.emplace(key, entry.cuts);
  });
  const Index index =
      Index::read(by_first("load", [&] { return check(file.emplace(path), present).bytes(); }));

  const Future declared = locked([&] {
    const kv::Call call = state_->begin("init", "");
    for (const auto& [key, cuts] : index.keys) {
      if (!present.contains(key)) state_->add_entry(key, cuts, call);
    }
    return call.future();
  });
  by_first("the end of load", [&] {
    finish(declared);
    state_->write(index.names(), {}, finish, [&](const Cuts& cuts, std::size_t piece) {
      return read_piece(*file, cuts, piece);
    });
    const auto in_force = std::make_shared<kv::Optimizers>();
    finish(locked([&] { return state_->optimize({}, /*changes=*/true, in_force); }));
    kv::Optimizers optimizers = index.optimizers;
    for (const auto& [key, cuts] : present) {  // Other keys keep theirs.
      if (!index.keys.contains(key))
        optimizers[key] = (*in_force)[in_force->contains(key) ? key : ""];
    }
    finish(locked([&] { return state_->optimize(optimizers, /*changes=*/false); }));
    return std::vector<std::byte>();
  });
  locked([&] {
    for (auto& [key, entry] : state_->entries) entry.last_step.reset();
    // Differences from the old values would be far too large for a coarse codec.
    for (const auto& [key, cuts] : index.keys) {
      state_->entries.at(key).copies = std::make_shared<kv::Copies>();
      state_->entries.at(key).last_difference.reset();
    }
  });
  return index.names();
}

}  // namespace thinwire
