// Streams whole keys, with their optimizer's state, between the servers and one worker.

#include <algorithm>
#include <deque>

#include "core/require.h"
#include "core/sha256.h"
#include "store/store_state.h"

namespace thinwire {
namespace {

using kv::Contents;
using kv::Cuts;
using kv::Message;
using kv::Saved;
using kv::Verb;

// Bounds the memory of a transfer, by waiting for the oldest piece once too many are under way.
class PiecesInFlight {
 public:
  explicit PiecesInFlight(ParameterStore::Waiter finish) : finish_(std::move(finish)) {}

  // `then` runs on the caller's thread, in the order of the pieces.
  void add(Future future, std::function<void()> then = {}) {
    pieces_.emplace_back(std::move(future), std::move(then));
    wait_until(kMost - 1);
  }

  void wait_until(std::size_t left) {
    for (; pieces_.size() > left; pieces_.pop_front()) {
      finish_(pieces_.front().first);
      if (pieces_.front().second) pieces_.front().second();
    }
  }

 private:
  static constexpr std::size_t kMost = 64;

  ParameterStore::Waiter finish_;
  std::deque<std::pair<Future, std::function<void()>>> pieces_;
};

int server_of(const kv::Entry& entry, std::size_t piece) {
  const auto ends_later = [piece](const kv::Share& share) {
    return piece < share.pieces.first + share.pieces.count;
  };
  return std::ranges::find_if(entry.shares, ends_later)->server;
}

// Sync mode updates piece by piece, so a round that has failed can leave a key half updated.
auto expect_whole_updates(const std::string& key) {
  return [key, first = std::make_shared<std::optional<kv::Progress>>()](const Message& answer) {
    const auto progress = ByteReader(answer.header, "answer of a server").get<kv::Progress>();
    if (!*first) *first = progress;
    if (progress.pieces == 0 && progress.pushes == (*first)->pushes) return;
    throw Error(cat("key ", printable(key), " is half updated, as a worker stopped in the middle ",
                    "of its push: resume from the last checkpoint"));
  };
}

void check_arrays(const kv::Entry& entry, const std::vector<TensorView>& arrays) {
  require(arrays.size() <= kv::kMostStates, "no optimizer has so many arrays of state");
  for (const TensorView& array : arrays) {
    entry.check_like(array, entry.cuts.shape);
    require(array.contiguous() && array.place().on_host(),
            "the tensor must be contiguous, and on the CPU");
  }
}

// One piece of array number `index` in a message's body.
TensorView array_in(const Buffer& body, const Cuts& cuts, std::size_t piece, std::size_t index) {
  return {body.data() + index * kv::array_size(cuts, piece), wide(cuts.dtype),
          cuts.shape_of(cuts.rows_of({piece, 1}).count)};
}

}  // namespace

ParameterStore::Waiter ParameterStore::State::or_wait(const Waiter& waiter) const {
  if (waiter) return waiter;
  return [this](const Future& future) {
    group->await(future);
    future.wait();
  };
}

void ParameterStore::State::read(const std::vector<std::string>& keys, Contents contents,
                                 const Waiter& finish, const PieceSink& take) {
  const std::uint64_t snapshot = locked([&] { return snapshots++; });
  const auto ask_all = [&](Verb verb, kv::Errand errand) {
    const auto held = lock();
    const kv::Call call = begin("snapshot", "", std::move(errand));
    for (const std::string& key : keys) {
      kv::Request request{0, {serialize(verb, key, snapshot, contents)}};
      if (verb == Verb::kSnapshot) request.on_answer = expect_whole_updates(key);
      for (const kv::Share& share : entries.at(key).shares) {
        request.server = share.server;
        call.send(request);
      }
    }
    return call.future();
  };
  const auto ask_for = [&](const std::string& key, const Cuts& cuts, std::uint64_t piece,
                           std::shared_ptr<Message> kept) {
    const auto keep = [kept = std::move(kept), contents,
                       size = kv::array_size(cuts, piece)](const Message& answer) {
      if (answer.header.size() != sizeof(Saved) ||
          !thinwire::load<Saved>(answer.header.data()).fits(size, answer.body.size(), contents))
        throw DecodeError("a server has sent values that do not fit their key");
      *kept = answer;
    };
    const auto held = lock();
    const kv::Call call = begin("save", key);
    call.send(
        {server_of(entries.at(key), piece), {serialize(Verb::kRead, key, snapshot, piece)}, keep});
    return call.future();
  };

  try {
    finish(ask_all(Verb::kSnapshot, {.after_earlier = true}));
    PiecesInFlight in_flight(finish);
    for (const std::string& key : keys) {
      const Cuts cuts = locked([&] { return entries.at(key).cuts; });
      for (std::size_t piece = 0; piece < cuts.pieces; ++piece) {
        const auto kept = std::make_shared<Message>();
        in_flight.add(ask_for(key, cuts, piece, kept), [&take, cuts, piece, kept] {
          take(cuts, piece, thinwire::load<Saved>(kept->header.data()), kept->body);
        });
      }
    }
    in_flight.wait_until(0);
  } catch (...) {
    const std::exception_ptr cause = std::current_exception();
    try {  // Otherwise the servers would go on copying rows for this snapshot.
      ask_all(Verb::kDropSnapshot, {.after_earlier = true, .minds_losses = false});
    } catch (const std::exception&) {
      std::rethrow_exception(cause);  // The store or its group has ended, and so has the snapshot.
    }
    throw;
  }
}

void ParameterStore::State::write(const std::vector<std::string>& keys, const kv::WriteTag& tag,
                                  const Waiter& finish, const PieceSource& make) {
  PiecesInFlight in_flight(finish);
  for (const std::string& key : keys) {
    const Cuts cuts = locked([&] { return entries.at(key).cuts; });
    for (std::uint64_t piece = 0; piece < cuts.pieces; ++piece) {
      const std::pair<Saved, Buffer> made = make(cuts, piece);
      in_flight.add(locked([&] {
        // The first piece follows this worker's pushes, and the rest follow the first.
        const kv::Call call = begin("load", key, {.after_earlier = piece == 0});
        call.send({server_of(entries.at(key), piece),
                   {serialize(Verb::kWrite, key, piece, made.first, tag), made.second}});
        return call.future();
      }));
    }
  }
  in_flight.wait_until(0);
}

Saved ParameterStore::State::read_into(const StoreKey& key, Contents contents,
                                       const std::vector<TensorView>& outs, const Waiter& waiter) {
  locked([&] { check_arrays(entry(key), outs); });
  for (const TensorView& out : outs) out.check_writable();
  Saved found;
  read({key.text}, contents, or_wait(waiter),
       [&](const Cuts& cuts, std::size_t piece, const Saved& saved, const Buffer& body) {
         found = saved;
         for (std::size_t i = 0; i < outs.size(); ++i) {
           const TensorView out = cuts.piece(outs[i], piece);
           if (i < saved.arrays(contents).count) {
             copy_values(out, array_in(body, cuts, piece, i));
           } else {
             std::fill_n(out.data(), out.size_bytes(), std::byte{0});
           }
         }
       });
  return found;
}

void ParameterStore::State::write_from(const StoreKey& key, Contents contents, const Saved& saved,
                                       const std::vector<TensorView>& arrays,
                                       const Waiter& waiter) {
  locked([&] { check_arrays(entry(key), arrays); });
  Sha256 digest;
  for (const TensorView& array : arrays) digest.add({array.data(), array.size_bytes()});
  const kv::WriteTag tag{contents, thinwire::load<std::uint64_t>(digest.finish().data()),
                         locked([&] { return write_epoch(); })};
  write({key.text}, tag, or_wait(waiter), [&](const Cuts& cuts, std::size_t piece) {
    const Buffer body = RpcService::allocate(arrays.size() * kv::array_size(cuts, piece));
    for (std::size_t i = 0; i < arrays.size(); ++i)
      copy_values(array_in(body, cuts, piece, i), cuts.piece(arrays[i], piece));
    return std::pair(saved, body);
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
  const auto kind = static_cast<std::uint64_t>(kv::Rule({optimizer}).kind);
  const Saved saved = state_->read_into(key, Contents::kState, outs, waiter);
  return saved.kind == kind ? saved.steps : 0;
}

void ParameterStore::write_optimizer_state(const StoreKey& key, const std::string& optimizer,
                                           std::uint64_t steps,
                                           const std::vector<TensorView>& arrays,
                                           const Waiter& waiter) {
  const auto kind = static_cast<std::uint64_t>(kv::Rule({optimizer}).kind);
  state_->write_from(key, Contents::kState, {kind, arrays.size(), steps}, arrays, waiter);
}

}  // namespace thinwire
