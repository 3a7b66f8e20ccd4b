#include "store/server.h"

#include <algorithm>
#include <climits>

#include "collective/group_state.h"
#include "core/activity.h"
#include "core/maps.h"
#include "core/random.h"
#include "core/shared_error.h"

namespace thinwire::kv {
namespace {

constexpr int kChecksPerTimeout = 16;
constexpr std::uint64_t kMaxStores = 1 << 16;

std::exception_ptr out_of_memory(int rank, const std::string& key) {
  return std::make_exception_ptr(NoRoomError(cat("rank ", rank, " has no room for its part of key ",
                                                 printable(key), ": add servers, or memory")));
}

// Ends the future of `serve_stores` once all workers have departed.
class ShutdownWatcher final : public RpcService::Handler {
 public:
  static constexpr std::uint64_t kAddress = ~std::uint64_t{0};

  ShutdownWatcher(int workers, Promise promise)
      : workers_(workers), remaining_(workers), promise_(std::move(promise)) {}

  std::size_t max_payload_size() const override { return 0; }
  void serve(int /*peer*/, Message /*request*/, RpcService::ResponseCallback /*respond*/) override {
    throw Error("it is not meant for a store");
  }
  void on_departure(int peer) override {
    if (peer < workers_ && --remaining_ == 0) promise_.finish();
  }
  void on_stop(const std::exception_ptr& error) override { promise_.finish(error); }
  bool idle() const override { return true; }

 private:
  int workers_;
  int remaining_;
  Promise promise_;
};

}  // namespace

void Server::serve(int peer, Message request, RpcService::ResponseCallback respond) {
  ByteReader reader(request.header, "request to a store");
  const auto opcode = reader.get<Opcode>();
  const std::string key(reader.get_text());
  if (opcode == Opcode::kHello) configure(reader.get<StoreConfig>());
  if (opcode == Opcode::kSequence) {
    last_request_ = last_progress_ = now();
    updater_of(key).sequencer().receive(peer, reader.get<Sequencer::Notice>());
    return respond({}, nullptr);
  }
  if (peer >= worker_set_.size()) reader.fail("it does not come from a worker");
  respond = [token = response_tokens_[peer], send = std::move(respond)](
                Message message, const auto& error) { send(std::move(message), error); };
  last_request_ = now();
  if (opcode != Opcode::kBarrier && opcode != Opcode::kPull) last_progress_ = now();

  switch (opcode) {
    case Opcode::kHello:
    case Opcode::kProgress:
    case Opcode::kSequence:
      return respond({}, nullptr);
    case Opcode::kBarrier:
      return enter_barrier(peer, key, reader, request.payload, std::move(respond));
    case Opcode::kDeclare:
      try {
        declare(key, reader);
      } catch (const std::bad_alloc&) {
        return respond({}, out_of_memory(rank_, key));
      }
      return respond({}, nullptr);
    case Opcode::kFill: {
      Shard& shard = updater_of(key).shard();
      const auto [pieces, seed, deviation] = get<std::tuple<Range, std::uint64_t, double>>(reader);
      for (std::size_t i = 0; i < pieces.count; ++i)
        shard.fill(shard.checked_piece(pieces.first + i), seed, deviation);
      return respond({}, nullptr);
    }
    case Opcode::kWrite:
      write(peer, hash(text_of(request.header)), key, reader, request.payload);
      return respond({}, nullptr);
    case Opcode::kSnapshot: {
      const Shard::SnapshotId id{peer, reader.get<std::uint64_t>()};
      return updater_of(key).snapshot(id, reader.get<Contents>(), std::move(respond), now());
    }
    case Opcode::kRead: {
      Shard& shard = updater_of(key).shard();
      const Shard::SnapshotId id{peer, reader.get<std::uint64_t>()};
      return respond(shard.read(id, shard.checked_piece(reader.get<std::uint64_t>())), nullptr);
    }
    case Opcode::kDropSnapshot:
      updater_of(key).shard().drop_snapshot({peer, reader.get<std::uint64_t>()});
      return respond({}, nullptr);
    case Opcode::kSetOptimizer:
      return respond(serve_optimizer_request(peer, hash(text_of(request.header)), reader), nullptr);
    case Opcode::kPush: {
      const trace::Span span("decode and update", key + ", served");
      return updater_of(key).push(peer, get<PushHeader>(reader), request.payload,
                                  std::move(respond), now());
    }
    case Opcode::kPull:
      return pull(peer, updater_of(key), reader, request.payload, std::move(respond));
    case Opcode::kLeave:
      if (peer == rank_) pending_local_close_ = respond;
      if (peer != rank_) respond({}, nullptr);
      return record_departure(peer, std::make_exception_ptr(PeerLostError(
                                        peer, cat("rank ", peer, " has closed its store"))));
  }
  reader.fail("it asks for nothing known");
}

void Server::configure(const StoreConfig& config) {
  using namespace std::chrono_literals;
  if (worker_set_.size() != 0) return;  // A barrier checks that the workers' options agree.
  if (config.workers < 1 || config.workers > group_size_ || config.timeout < 10ms ||
      config.timeout > GroupOptions::kLongestTimeout) {
    throw DecodeError("its configuration is out of range");
  }
  worker_set_.config = config;
  for (int worker = 0; worker < config.workers; ++worker) {
    worker_set_.departed.push_back(service_->loss_of(worker));
    response_tokens_.push_back(std::make_shared<int>());
  }
  check_timeouts();
}

void Server::enter_barrier(int peer, const std::string& barrier_id, ByteReader& reader,
                           Buffer payload, RpcService::ResponseCallback respond) {
  const auto [description, needs] = get<std::tuple<std::string, BarrierNeeds>>(reader);
  Barriers::Arrival arrival{description, std::move(payload), needs != BarrierNeeds::kNothing,
                            nullptr,     std::move(respond), now()};
  if (peer == 0 && needs == BarrierNeeds::kKey && !keys_.contains(barrier_id))
    arrival.error = out_of_memory(rank_, barrier_id);
  barriers_.arrive(barrier_id, peer, std::move(arrival));
}

void Server::declare(const std::string& key, ByteReader& reader) {
  keys_.erase(key);  // A failed init may have left a shard behind.
  const Partitioning layout = get_partitioning(reader);
  const auto sections = reader.get<Range>();
  if (sections.count == 0 || sections.first >= layout.sections ||
      sections.count > layout.sections - sections.first)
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
  ShardUpdater& updater = keys_
                              .try_emplace(key, key, Shard(layout, sections), worker_set_, rank_,
                                           std::move(servers), send)
                              .first->second;
  updater.set_rule(UpdateRule(optimizer_of(key)));
  max_payload_size_ =
      std::max(max_payload_size_, layout.max_payload_size(updater.shard().rows().count));
}

// Notices overtake a worker's pushes on the same link, and stay in order among themselves.
void Server::notify(const std::string& key, int server, const Sequencer::Notice& notice) {
  const Message request{serialize(Opcode::kSequence, key, notice), {}, INT_MAX};
  service_->call({address_, server, address_}, request, /*timeout=*/{},
                 [this, key, server](const Message& /*response*/, const std::exception_ptr& error) {
                   if (error && keys_.contains(key)) on_server_lost(keys_.at(key), server);
                 });
}

void Server::on_server_lost(ShardUpdater& updater, int server) {
  if (std::ranges::count(updater.sequencer().servers(), server) == 0) return;
  for (int worker = 0; worker < worker_set_.size(); ++worker)
    updater.sequencer().abort(worker, server);
}

void Server::write(int peer, std::uint64_t digest, const std::string& key, ByteReader& reader,
                   const Buffer& payload) {
  Shard& shard = updater_of(key).shard();
  const std::size_t piece = shard.checked_piece(reader.get<std::uint64_t>());
  const auto state_info = reader.get<StateInfo>();
  const Contents contents = reader.get<WriteHeader>().contents;
  const auto apply = [&] { shard.write(piece, state_info, contents, payload); };
  // All workers may repeat the load of a value or of state. A patch follows from the worker's own
  // last pull, so it is never a repeat.
  if (contents != Contents::kValue && contents != Contents::kState) return apply();
  const char* const part = contents == Contents::kValue ? " value " : " state ";
  writes_.apply_once(peer, {cat(key, part, piece)}, digest, apply);
}

// An invalid optimizer is the caller's error, so the response carries it as text.
Message Server::serve_optimizer_request(int peer, std::uint64_t digest, ByteReader& reader) {
  const bool is_partial = get<bool>(reader);
  const auto optimizers = get<Optimizers>(reader);
  if (optimizers.empty()) return {serialize("", optimizers_)};
  try {
    optimizer_calls_.apply_once(peer, keys_of(optimizers), digest,
                                [&] { change_optimizers(optimizers, is_partial); });
  } catch (const std::invalid_argument& error) {
    return {serialize(error.what())};
  }
  return {serialize("")};
}

void Server::change_optimizers(const Optimizers& optimizers, bool is_partial) {
  Optimizers next = optimizers.contains("") && !is_partial ? Optimizers() : optimizers_;
  for (const auto& [key, optimizer] : optimizers) {
    if (!is_partial) next[key] = optimizer.completed();
    if (!is_partial) continue;
    next.emplace(key, optimizer_of(key));
    const bool all_none =
        std::ranges::all_of(next, [](auto& entry) { return entry.second.name == "none"; });
    // The empty key means all keys. It skips "none", which has no settings, unless every optimizer
    // is "none": then `completed` reports the unknown setting.
    for (auto& [other, current] : next) {
      if (key.empty() ? current.name == "none" && !all_none : other != key) continue;
      for (const auto& [setting, value] : optimizer.settings) current.settings[setting] = value;
      current = current.completed();
    }
  }
  optimizers_ = std::move(next);
  for (auto& [key, updater] : keys_) {
    if (optimizers.contains("") || optimizers.contains(key))
      updater.set_rule(UpdateRule(optimizer_of(key)));
  }
}

void Server::pull(int peer, ShardUpdater& updater, ByteReader& reader, const Buffer& payload,
                  RpcService::ResponseCallback respond) {
  const auto header = get<PullHeader>(reader);
  const Codec codec(reader.get_text());
  Shard& shard = updater.shard();
  std::vector<std::int64_t> rows;
  if (header.piece == PullHeader::kRows) {
    ByteReader numbers(payload.bytes(), "pull");
    rows = get_row_numbers(numbers, shard.rows());
  } else {
    shard.checked_piece(header.piece);
  }
  const auto make_response = [&shard, peer, header, codec, payload, rows = std::move(rows)] {
    if (header.piece != PullHeader::kRows && header.delta_count != PullHeader::kInSync)
      shard.reset_delta_encoder(peer, header, payload);
    Message message = header.piece == PullHeader::kRows ? shard.pull_rows(rows, codec, header.seed)
                                                        : shard.pull_piece(peer, header, codec);
    message.priority = static_cast<int>(header.priority);
    return message;
  };
  updater.pull(peer, header, make_response, std::move(respond), now());
}

void Server::on_departure(int peer) {
  const bool was_working =
      peer < worker_set_.size() && !worker_set_.departed[peer] && !worker_set_.synchronous();
  for (auto& [key, updater] : keys_) {
    on_server_lost(updater, peer);
    if (was_working) updater.sequencer().abort(peer, rank_);
  }
  record_departure(peer, service_->loss_of(peer));
}

void Server::record_departure(int worker, const std::exception_ptr& loss) {
  if (worker >= worker_set_.size()) return;
  if (!worker_set_.departed[worker]) worker_set_.departed[worker] = loss;
  barriers_.release();
  for (auto& [key, updater] : keys_) {
    updater.shard().drop_snapshots_of(worker);
    updater.release();
  }
  if (!std::ranges::all_of(worker_set_.departed, [](auto& error) { return error != nullptr; }))
    return;
  if (pending_local_close_) pending_local_close_({}, nullptr);
  service_->close(address_);
  on_stop(nullptr);
}

void Server::check_timeouts() {
  const Duration deadline = now() - worker_set_.config.timeout;
  if (last_progress_ <= deadline) {
    barriers_.expire(deadline);
    for (auto& [key, updater] : keys_) updater.expire(deadline);
  }
  if (pending_local_close_ && last_request_ <= deadline) {
    std::vector<int> remaining;
    for (int worker = 0; worker < worker_set_.size(); ++worker) {
      if (!worker_set_.departed[worker]) remaining.push_back(worker);
    }
    std::exchange(pending_local_close_, nullptr)(
        {}, worker_set_.timeout(rank_, remaining, "to close the store"));
  }
  if (++checks_ % (kChecksPerTimeout / 2) == 0) {
    for (int worker = 0; worker < worker_set_.size(); ++worker) {
      if (worker != rank_ && !worker_set_.departed[worker] &&
          response_tokens_[worker].use_count() > 1)
        service_->send_keepalive(worker);
    }
  }
  service_->loop().post_after(
      worker_set_.config.timeout / kChecksPerTimeout, [weak = weak_from_this()] {
        if (const auto self = weak.lock(); self && self->service_ != nullptr)
          self->check_timeouts();
      });
}

void Server::on_stop(const std::exception_ptr& /*error*/) {
  service_ = nullptr;
  pending_local_close_ = nullptr;
  keys_.clear();
}

ShardUpdater& Server::updater_of(const std::string& key) {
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
  const auto guard = group.state()->lock_open();
  group.state()->loop->post([=, scheduler = group.state()->scheduler] {
    RpcService& service = scheduler->service();
    service.open_on_demand([&service, rank, size](std::uint64_t address) {
      return address < kv::kMaxStores ? std::make_shared<kv::Server>(service, address, rank, size)
                                      : nullptr;
    });
    service.open(kv::ShutdownWatcher::kAddress,
                 std::make_shared<kv::ShutdownWatcher>(workers, promise));
  });
  return promise.future();
}

}  // namespace thinwire
