// Streams whole keys, with their optimizer's state, between the servers and one worker.

#include <algorithm>
#include <deque>

#include "core/require.h"
#include "core/sha256.h"
#include "store/store_state.h"

namespace thinwire {
namespace {

using kv::Contents;
using kv::Message;
using kv::Opcode;
using kv::Partitioning;
using kv::StateInfo;

// Bounds the memory of a transfer, by waiting for the oldest piece once too many are in flight.
class PiecesInFlight {
 public:
  explicit PiecesInFlight(ParameterStore::Waiter wait_for) : wait_for_(std::move(wait_for)) {}

  // `on_done` runs on the caller's thread, in the order of the pieces.
  void add(Future future, std::function<void()> on_done = {}) {
    pieces_.emplace_back(std::move(future), std::move(on_done));
    drain_to(kMaxInFlight - 1);
  }

  void drain_to(std::size_t max_in_flight) {
    for (; pieces_.size() > max_in_flight; pieces_.pop_front()) {
      wait_for_(pieces_.front().first);
      if (pieces_.front().second) pieces_.front().second();
    }
  }

 private:
  static constexpr std::size_t kMaxInFlight = 64;

  ParameterStore::Waiter wait_for_;
  std::deque<std::pair<Future, std::function<void()>>> pieces_;
};

int server_of(const kv::KeyEntry& entry, std::size_t piece) {
  const auto ends_later = [piece](const kv::ShardRange& shard) {
    return piece < shard.pieces.first + shard.pieces.count;
  };
  return std::ranges::find_if(entry.shards, ends_later)->server;
}

// Returns a callback that checks that all shards took their snapshots after the same whole pushes.
// Sync mode updates piece by piece, so a round that has failed can leave a key half updated.
auto expect_whole_updates(const std::string& key) {
  return [key, first = std::make_shared<std::optional<kv::Progress>>()](const Message& response) {
    const auto progress = ByteReader(response.header, "answer of a server").get<kv::Progress>();
    if (!*first) *first = progress;
    if (progress.pieces == 0 && progress.pushes == (*first)->pushes) return;
    throw Error(cat("key ", printable(key), " is half updated, as a worker stopped in the middle ",
                    "of its push: resume from the last checkpoint"));
  };
}

void check_arrays(const kv::KeyEntry& entry, const std::vector<TensorView>& arrays) {
  require(arrays.size() <= kv::kMaxStateArrays, "no optimizer has so many arrays of state");
  for (const TensorView& array : arrays) {
    entry.check_tensor(array, entry.layout.shape);
    require(array.contiguous() && array.place().on_host(),
            "the tensor must be contiguous, and on the CPU");
  }
}

// Views array number `index` in the payload of a piece.
TensorView array_in(const Buffer& payload, const Partitioning& layout, std::size_t piece,
                    std::size_t index) {
  return {payload.data() + index * kv::array_size(layout, piece), accumulator_dtype(layout.dtype),
          layout.shape_of(layout.rows_of({piece, 1}).count)};
}

}  // namespace

ParameterStore::Waiter ParameterStore::State::waiter_or_default(const Waiter& waiter) const {
  if (waiter) return waiter;
  return [this](const Future& future) {
    group->await(future);
    future.wait();
  };
}

void ParameterStore::State::read(const std::vector<std::string>& keys, Contents contents,
                                 const Waiter& wait_for, const PieceSink& sink) {
  const std::uint64_t snapshot = locked([&] { return snapshots++; });
  const auto send_to_shards = [&](Opcode opcode, kv::RequestBatch batch) {
    const auto guard = lock();
    const kv::Call call = begin_call("snapshot", "", std::move(batch));
    for (const std::string& key : keys) {
      kv::Request request{0, {serialize(opcode, key, snapshot, contents)}};
      if (opcode == Opcode::kSnapshot) request.on_response = expect_whole_updates(key);
      for (const kv::ShardRange& shard : entries.at(key).shards) {
        request.server = shard.server;
        call.send(request);
      }
    }
    return call.future();
  };
  const auto request_piece = [&](const std::string& key, const Partitioning& layout,
                                 std::uint64_t piece, std::shared_ptr<Message> received) {
    const auto on_response = [received = std::move(received), contents,
                              size = kv::array_size(layout, piece)](const Message& response) {
      if (response.header.size() != sizeof(StateInfo) ||
          !thinwire::load<StateInfo>(response.header.data())
               .fits(size, response.payload.size(), contents))
        throw DecodeError("a server has sent values that do not fit their key");
      *received = response;
    };
    const auto guard = lock();
    const kv::Call call = begin_call("save", key);
    call.send({server_of(entries.at(key), piece),
               {serialize(Opcode::kRead, key, snapshot, piece)},
               on_response});
    return call.future();
  };

  try {
    wait_for(send_to_shards(Opcode::kSnapshot, {.exclusive = true}));
    PiecesInFlight in_flight(wait_for);
    for (const std::string& key : keys) {
      const Partitioning layout = locked([&] { return entries.at(key).layout; });
      for (std::size_t piece = 0; piece < layout.pieces; ++piece) {
        const auto received = std::make_shared<Message>();
        in_flight.add(request_piece(key, layout, piece, received),
                      [&sink, layout, piece, received] {
                        sink(layout, piece, thinwire::load<StateInfo>(received->header.data()),
                             received->payload);
                      });
      }
    }
    in_flight.drain_to(0);
  } catch (...) {
    const std::exception_ptr cause = std::current_exception();
    try {  // Otherwise the servers would go on copying rows for this snapshot.
      send_to_shards(Opcode::kDropSnapshot, {.exclusive = true, .fail_on_server_loss = false});
    } catch (const std::exception&) {
      std::rethrow_exception(cause);  // The store or its group has ended, and so has the snapshot.
    }
    throw;
  }
}

void ParameterStore::State::write(const std::vector<std::string>& keys,
                                  const kv::WriteHeader& header, const Waiter& wait_for,
                                  const PieceSource& source) {
  PiecesInFlight in_flight(wait_for);
  for (const std::string& key : keys) {
    const Partitioning layout = locked([&] { return entries.at(key).layout; });
    for (std::uint64_t piece = 0; piece < layout.pieces; ++piece) {
      const std::pair<StateInfo, Buffer> data = source(layout, piece);
      in_flight.add(locked([&] {
        // The first piece follows this worker's pushes, and the rest follow the first.
        const kv::Call call = begin_call("load", key, {.exclusive = piece == 0});
        call.send({server_of(entries.at(key), piece),
                   {serialize(Opcode::kWrite, key, piece, data.first, header), data.second}});
        return call.future();
      }));
    }
  }
  in_flight.drain_to(0);
}

StateInfo ParameterStore::State::read_into(const StoreKey& key, Contents contents,
                                           const std::vector<TensorView>& outs,
                                           const Waiter& waiter) {
  locked([&] { check_arrays(entry(key), outs); });
  for (const TensorView& out : outs) out.check_writable();
  StateInfo found;
  read({key.text}, contents, waiter_or_default(waiter),
       [&](const Partitioning& layout, std::size_t piece, const StateInfo& state_info,
           const Buffer& payload) {
         found = state_info;
         for (std::size_t i = 0; i < outs.size(); ++i) {
           const TensorView out = layout.piece(outs[i], piece);
           if (i < state_info.arrays(contents).count) {
             copy_values(out, array_in(payload, layout, piece, i));
           } else {
             std::fill_n(out.data(), out.size_bytes(), std::byte{0});
           }
         }
       });
  return found;
}

void ParameterStore::State::write_from(const StoreKey& key, Contents contents,
                                       const StateInfo& state_info,
                                       const std::vector<TensorView>& arrays,
                                       const Waiter& waiter) {
  locked([&] { check_arrays(entry(key), arrays); });
  Sha256 digest;
  for (const TensorView& array : arrays) digest.add({array.data(), array.size_bytes()});
  const kv::WriteHeader header{contents, thinwire::load<std::uint64_t>(digest.finish().data()),
                               locked([&] { return write_time(); })};
  write({key.text}, header, waiter_or_default(waiter),
        [&](const Partitioning& layout, std::size_t piece) {
          const Buffer payload =
              RpcService::allocate(arrays.size() * kv::array_size(layout, piece));
          for (std::size_t i = 0; i < arrays.size(); ++i)
            copy_values(array_in(payload, layout, piece, i), layout.piece(arrays[i], piece));
          return std::pair(state_info, payload);
        });
}

void ParameterStore::read_value(const StoreKey& key, const TensorView& out, const Waiter& waiter) {
  state_->read_into(key, Contents::kValue, {out}, waiter);
}

void ParameterStore::write_value(const StoreKey& key, const TensorView& x, const Waiter& waiter) {
  state_->write_from(key, Contents::kValue, {}, {x}, waiter);
}

void ParameterStore::patch_value(const StoreKey& key, const TensorView& x, const Waiter& waiter) {
  require(is_floating(x.dtype()), "only floating-point values can be patched");
  state_->write_from(key, Contents::kPatch, {}, {x}, waiter);
}

std::uint64_t ParameterStore::read_optimizer_state(const StoreKey& key,
                                                   const std::string& optimizer,
                                                   const std::vector<TensorView>& outs,
                                                   const Waiter& waiter) {
  const auto kind = static_cast<std::uint64_t>(kv::UpdateRule({optimizer}).kind);
  const StateInfo state_info = state_->read_into(key, Contents::kState, outs, waiter);
  return state_info.kind == kind ? state_info.steps : 0;
}

void ParameterStore::write_optimizer_state(const StoreKey& key, const std::string& optimizer,
                                           std::uint64_t steps,
                                           const std::vector<TensorView>& arrays,
                                           const Waiter& waiter) {
  const auto kind = static_cast<std::uint64_t>(kv::UpdateRule({optimizer}).kind);
  state_->write_from(key, Contents::kState, {kind, arrays.size(), steps}, arrays, waiter);
}

}  // namespace thinwire
