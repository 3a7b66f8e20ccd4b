#include "store/server.h"

#include <algorithm>
#include <climits>

#include "collective/group_state.h"
#include "core/activity.h"
#include "core/random.h"
#include "core/shared_error.h"

namespace thinwire::kv {
namespace {

constexpr int kChecksPerTimeout = 16;
constexpr std::uint64_t kMostStores = 1 << 16;

std::exception_ptr no_room(int rank, const std::string& key) {
  return std::make_exception_ptr(NoRoomError(cat("rank ", rank, " has no room for its part of key ",
                                                 printable(key), ": add servers, or memory")));
}

// Tells `serve_stores` when its workers have gone.
class Watchman final : public RpcService::Handler {
 public:
  static constexpr std::uint64_t kAddress = ~std::uint64_t{0};

  Watchman(int workers, Promise promise)
      : workers_(workers), left_(workers), promise_(std::move(promise)) {}

  std::size_t largest_body() const override { return 0; }
  void serve(int /*peer*/, Message /*request*/, RpcService::Answer /*answer*/) override {
    throw Error("it is not meant for a store");
  }
  void on_departure(int peer) override {
    if (peer < workers_ && --left_ == 0) promise_.finish();
  }
  void on_stop(const std::exception_ptr& error) override { promise_.finish(error); }
  bool idle() const override { return true; }

 private:
  int workers_;
  int left_;
  Promise promise_;
};

}  // namespace

void Server::serve(int peer, Message request, RpcService::Answer answer) {
  ByteReader reader(request.header, "request to a store");
  const auto verb = reader.get<Verb>();
  const std::string key(reader.get_text());
  if (verb == Verb::kHello) greet(reader.get<Terms>());
  if (verb == Verb::kSequence) {
    last_request_ = last_progress_ = now();
    rounds_of(key).sequencer().receive(peer, reader.get<Sequencer::Notice>());
    return answer({}, nullptr);
  }
  if (peer >= team_.size()) reader.fail("it does not come from a worker");
  answer = [owed = tokens_[peer], send = std::move(answer)](Message message, const auto& error) {
    send(std::move(message), error);
  };
  last_request_ = now();
  if (verb != Verb::kMeet && verb != Verb::kPull) last_progress_ = now();

  switch (verb) {
    case Verb::kHello:
    case Verb::kProgress:
    case Verb::kSequence:
      return answer({}, nullptr);
    case Verb::kMeet:
      return meet(peer, key, reader, request.body, std::move(answer));
    case Verb::kDeclare:
      try {
        declare(key, reader);
      } catch (const std::bad_alloc&) {
        return answer({}, no_room(rank_, key));
      }
      return answer({}, nullptr);
    case Verb::kFill: {
      Shard& shard = rounds_of(key).shard();
      const auto [pieces, seed, deviation] = get<std::tuple<Range, std::uint64_t, double>>(reader);
      for (std::size_t i = 0; i < pieces.count; ++i)
        shard.fill(shard.checked(pieces.first + i), seed, deviation);
      return answer({}, nullptr);
    }
    case Verb::kWrite:
      write(peer, hash(text_of(request.header)), key, reader, request.body);
      return answer({}, nullptr);
    case Verb::kSnapshot: {
      const Shard::SnapshotId id{peer, reader.get<std::uint64_t>()};
      return rounds_of(key).snapshot(id, reader.get<Contents>(), std::move(answer), now());
    }
    case Verb::kRead: {
      Shard& shard = rounds_of(key).shard();
      const Shard::SnapshotId id{peer, reader.get<std::uint64_t>()};
      return answer(shard.read(id, shard.checked(reader.get<std::uint64_t>())), nullptr);
    }
    case Verb::kDropSnapshot:
      rounds_of(key).shard().drop_snapshot({peer, reader.get<std::uint64_t>()});
      return answer({}, nullptr);
    case Verb::kOptimize:
      return answer(optimize(peer, hash(text_of(request.header)), reader), nullptr);
    case Verb::kPush: {
      const trace::Span span("decode and update", key + ", served");
      return rounds_of(key).push(peer, get<PushTag>(reader), request.body, std::move(answer),
                                 now());
    }
    case Verb::kPull:
      return pull(peer, rounds_of(key), reader, request.body, std::move(answer));
    case Verb::kLeave:
      if (peer == rank_) lingering_ = answer;
      if (peer != rank_) answer({}, nullptr);
      return on_peer_closed(peer, std::make_exception_ptr(PeerLostError(
                                      peer, cat("rank ", peer, " has closed its store"))));
  }
  reader.fail("it asks for nothing known");
}

void Server::greet(const Terms& terms) {
  using namespace std::chrono_literals;
  if (team_.size() != 0) return;  // A meeting compares the workers' terms.
  if (terms.workers < 1 || terms.workers > group_size_ || terms.timeout < 10ms ||
      terms.timeout > GroupOptions::kLongestTimeout) {
    throw DecodeError("its terms are out of range");
  }
  team_.terms = terms;
  for (int worker = 0; worker < terms.workers; ++worker) {
    team_.gone.push_back(service_->loss_of(worker));
    tokens_.push_back(std::make_shared<int>());
  }
  watch();
}

void Server::meet(int peer, const std::string& topic, ByteReader& reader, Buffer body,
                  RpcService::Answer answer) {
  const auto [title, need] = get<std::tuple<std::string, Need>>(reader);
  Meetings::Arrival arrival{title,   std::move(body),   need != Need::kNothing,
                            nullptr, std::move(answer), now()};
  if (peer == 0 && need == Need::kKey && !keys_.contains(topic))
    arrival.error = no_room(rank_, topic);
  meetings_.arrive(topic, peer, std::move(arrival));
}

void Server::declare(const std::string& key, ByteReader& reader) {
  keys_.erase(key);  // Of an init that failed.
  const Cuts cuts = get_cuts(reader);
  const auto sections = reader.get<Range>();
  if (sections.count == 0 || sections.first >= cuts.sections ||
      sections.count > cuts.sections - sections.first)
    reader.fail("its sections are out of range");
  std::vector<int> servers;
  while (!reader.rest().empty()) {
    servers.push_back(reader.get<std::int32_t>());
    if (servers.back() < 0 || servers.back() >= group_size_) reader.fail("a server is unknown");
  }
  if (std::ranges::count(servers, rank_) != 1) reader.fail("it is for other servers");
  const auto send = [this, key](int server, const Sequencer::Notice& notice) {
    notify(key, server, notice);
  };
  Rounds& rounds =
      keys_.try_emplace(key, key, Shard(cuts, sections), team_, rank_, std::move(servers), send)
          .first->second;
  rounds.set_rule(Rule(optimizer_of(key)));
  largest_body_ = std::max(largest_body_, cuts.largest_body(rounds.shard().rows().count));
}

// Notices overtake a worker's pushes on the same link, and stay in order among themselves.
void Server::notify(const std::string& key, int server, const Sequencer::Notice& notice) {
  const Message request{serialize(Verb::kSequence, key, notice), {}, INT_MAX};
  service_->call({address_, server, address_}, request, /*patience=*/{},
                 [this, key, server](const Message& /*answer*/, const std::exception_ptr& error) {
                   if (error && keys_.contains(key)) lose_server(keys_.at(key), server);
                 });
}

void Server::lose_server(Rounds& rounds, int server) {
  if (std::ranges::count(rounds.sequencer().servers(), server) == 0) return;
  for (int worker = 0; worker < team_.size(); ++worker) rounds.sequencer().abort(worker, server);
}

void Server::write(int peer, std::uint64_t digest, const std::string& key, ByteReader& reader,
                   const Buffer& body) {
  Shard& shard = rounds_of(key).shard();
  const std::size_t piece = shard.checked(reader.get<std::uint64_t>());
  const auto saved = reader.get<Saved>();
  const Contents contents = reader.get<WriteTag>().contents;
  const auto apply = [&] { shard.write(piece, saved, contents, body); };
  // Only a load is repeated by all workers. A patch follows from the worker's own last pull.
  if (contents != Contents::kValue && contents != Contents::kState) return apply();
  const char* const part = contents == Contents::kValue ? " value " : " state ";
  writes_.apply_once(peer, {cat(key, part, piece)}, digest, apply);
}

// A mistake here is the caller's, and goes back as text.
Message Server::optimize(int peer, std::uint64_t digest, ByteReader& reader) {
  const bool changes = get<bool>(reader);
  const auto given = get<Optimizers>(reader);
  if (given.empty()) return {serialize("", optimizers_)};
  RepeatedCalls::Targets keys;
  for (const auto& [key, optimizer] : given) keys.push_back(key);
  try {
    optimizer_calls_.apply_once(peer, keys, digest, [&] { change_optimizers(given, changes); });
  } catch (const std::invalid_argument& mistake) {
    return {serialize(mistake.what())};
  }
  return {serialize("")};
}

void Server::change_optimizers(const Optimizers& given, bool changes) {
  Optimizers next = given.contains("") && !changes ? Optimizers() : optimizers_;
  for (const auto& [key, optimizer] : given) {
    if (!changes) next[key] = optimizer.completed();
    if (!changes) continue;
    next.emplace(key, optimizer_of(key));
    const bool all_none =
        std::ranges::all_of(next, [](auto& entry) { return entry.second.name == "none"; });
    for (auto& [other, present] : next) {
      if (key.empty() ? present.name == "none" && !all_none : other != key) continue;
      for (const auto& [setting, value] : optimizer.settings) present.settings[setting] = value;
      present = present.completed();
    }
  }
  optimizers_ = std::move(next);
  for (auto& [key, rounds] : keys_) {
    if (given.contains("") || given.contains(key)) rounds.set_rule(Rule(optimizer_of(key)));
  }
}

void Server::pull(int peer, Rounds& rounds, ByteReader& reader, const Buffer& body,
                  RpcService::Answer answer) {
  const auto tag = get<PullTag>(reader);
  const Codec codec(reader.get_text());
  Shard& shard = rounds.shard();
  std::vector<std::int64_t> rows;
  if (tag.piece == PullTag::kRows) {
    ByteReader numbers(body.bytes(), "pull");
    rows = get_row_numbers(numbers, shard.rows());
  } else {
    shard.checked(tag.piece);
  }
  const auto respond = [&shard, peer, tag, codec, body, rows = std::move(rows)] {
    if (tag.piece != PullTag::kRows && tag.copy != PullTag::kInStep)
      shard.set_copy(peer, tag, body);
    Message message = tag.piece == PullTag::kRows ? shard.pull_rows(rows, codec, tag.seed)
                                                  : shard.pull_piece(peer, tag, codec);
    message.priority = static_cast<int>(tag.priority);
    return message;
  };
  rounds.pull(peer, tag, respond, std::move(answer), now());
}

void Server::on_departure(int peer) {
  const bool was_working = peer < team_.size() && !team_.gone[peer] && !team_.synchronous();
  for (auto& [key, rounds] : keys_) {
    lose_server(rounds, peer);
    if (was_working) rounds.sequencer().abort(peer, rank_);
  }
  on_peer_closed(peer, service_->loss_of(peer));
}

void Server::on_peer_closed(int worker, const std::exception_ptr& loss) {
  if (worker >= team_.size()) return;
  if (!team_.gone[worker]) team_.gone[worker] = loss;
  meetings_.release();
  for (auto& [key, rounds] : keys_) {
    rounds.shard().drop_snapshots_of(worker);
    rounds.release();
  }
  if (!std::ranges::all_of(team_.gone, [](auto& error) { return error != nullptr; })) return;
  if (lingering_) lingering_({}, nullptr);
  service_->close(address_);
  on_stop(nullptr);
}

void Server::watch() {
  const Duration deadline = now() - team_.terms.timeout;
  if (last_progress_ <= deadline) {
    meetings_.expire(deadline);
    for (auto& [key, rounds] : keys_) rounds.expire(deadline);
  }
  if (lingering_ && last_request_ <= deadline) {
    std::vector<int> staying;
    for (int worker = 0; worker < team_.size(); ++worker) {
      if (!team_.gone[worker]) staying.push_back(worker);
    }
    std::exchange(lingering_, nullptr)({}, team_.timeout(rank_, staying, "to close the store"));
  }
  if (++checks_ % (kChecksPerTimeout / 2) == 0) {
    for (int worker = 0; worker < team_.size(); ++worker) {
      if (worker != rank_ && !team_.gone[worker] && tokens_[worker].use_count() > 1)
        service_->send_keepalive(worker);
    }
  }
  service_->loop().post_after(team_.terms.timeout / kChecksPerTimeout, [weak = weak_from_this()] {
    if (const auto self = weak.lock(); self && self->service_ != nullptr) self->watch();
  });
}

void Server::on_stop(const std::exception_ptr& /*error*/) {
  service_ = nullptr;
  lingering_ = nullptr;
  keys_.clear();
}

Rounds& Server::rounds_of(const std::string& key) {
  const auto found = keys_.find(key);
  if (found == keys_.end()) throw Error(cat("it has no key ", printable(key)));
  return found->second;
}

const Optimizer& Server::optimizer_of(const std::string& key) const {
  return optimizers_.at(optimizers_.contains(key) ? key : "");
}

}  // namespace thinwire::kv

namespace thinwire {

Future serve_stores(const Group& group, int workers) {
  const int rank = group.rank();
  const int size = group.size();
  if (workers < 1 || workers > rank)
    throw std::invalid_argument(
        "the workers are the group's first ranks, and this must be a later one");
  const Promise promise;
  const auto held = group.state()->lock_open();
  group.state()->loop->post([=, scheduler = group.state()->scheduler] {
    RpcService& service = scheduler->service();
    service.open_on_demand([&service, rank, size](std::uint64_t address) {
      return address < kv::kMostStores ? std::make_shared<kv::Server>(service, address, rank, size)
                                       : nullptr;
    });
    service.open(kv::Watchman::kAddress, std::make_shared<kv::Watchman>(workers, promise));
  });
  return promise.future();
}

}  // namespace thinwire
