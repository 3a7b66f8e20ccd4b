#include "transport/rpc_service.h"

#include <algorithm>
#include <utility>

#include "core/shared_error.h"

namespace thinwire {
namespace {

constexpr std::size_t kLargestPooled = std::size_t{4} << 20;

// A body that comes in one frame need not be copied together. Shared memory takes none larger.
std::size_t frame_bytes_for(const Endpoint& endpoint) {
  const std::size_t largest = std::size_t{endpoint.engine == "shm" ? 512U : 1024U} << 10;
  return std::max(endpoint.chunk_bytes, std::min(16 * endpoint.chunk_bytes, largest));
}

}  // namespace

RpcService::RpcService(Channels& channels, const Endpoint& endpoint, std::function<void()> wake)
    : channels_(channels),
      loop_(*endpoint.loop),
      rank_(endpoint.rank),
      size_(endpoint.size),
      frame_bytes_(frame_bytes_for(endpoint)),
      wake_(std::move(wake)),
      closed_peers_(size_) {}

// Not from the engine's pool, whose buffers are whole chunks.
Buffer RpcService::allocate(std::size_t size) {
  static const BufferPool& pool = *new BufferPool;
  return size <= kLargestPooled ? pool.allocate(size) : Buffer::of_size(size);
}

std::exception_ptr RpcService::loss_of(int peer, bool unless_left) const {
  const auto& departure = channels_.departure(peer);
  if (!departure) return nullptr;
  if (unless_left && departure->close_message) return nullptr;
  return std::make_exception_ptr(
      PeerLostError(peer, cat("rank ", rank_, " lost rank ", peer, ": ", departure->why)));
}

void RpcService::open(std::uint64_t address, std::shared_ptr<Handler> handler) {
  if (error_) return handler->on_stop(error_);
  queues_.resize(2 * size_);
  handlers_.emplace(address, std::move(handler));
  wake_();
}

void RpcService::close(std::uint64_t address) {
  calls_.end_if([&](const Call& call) { return call.caller == address; }, [](const Call&) {});
  handlers_.erase(address);
  wake_();
}

void RpcService::open_on_demand(std::function<std::shared_ptr<Handler>(std::uint64_t)> make) {
  make_handler_ = std::move(make);
}

void RpcService::call(Route route, const Message& request, Duration timeout, Answer answer) {
  const auto id = calls_.add({route.peer, loop_.now() + timeout, std::move(answer), route.from});
  queue(route.peer, kRequests, {id, route.to}, request);
}

// It is the answer to no call.
void RpcService::send_keepalive(int peer) { queue(peer, kAnswers, {UINT64_MAX}, {}); }

void RpcService::queue(int peer, int lane, Preamble preamble, const Message& message) {
  preamble.body_size = message.body.size();
  std::deque<Buffer> frames{
      channels_.pool().copy(ByteWriter().put(preamble).put_bytes(message.header).bytes())};
  for (Buffer rest = message.body; rest.size() > 0; rest = rest.after(frames.back().size())) {
    frames.push_back(rest.first(peer == rank_ ? rest.size() : std::min(rest.size(), frame_bytes_)));
  }
  line(peer, lane).waiting.emplace(message.priority, std::move(frames));
  wake_();
}

bool RpcService::pump() {
  bool moved = false;
  for (int peer = 0; !queues_.empty() && peer < size_; ++peer) {
    for (const int lane : {kAnswers, kRequests}) moved |= receive(peer, lane);
    for (const int lane : {kAnswers, kRequests}) moved |= send(peer, lane);
    if (channels_.departure(peer)) on_peer_closed(peer);
  }
  return moved;
}

bool RpcService::send(int peer, int lane) {
  auto& [frames, waiting, arriving] = line(peer, lane);
  bool moved = false;
  while (!(frames.empty() && waiting.empty()) && channels_.can_send(peer, lane)) {
    if (frames.empty()) frames = std::move(waiting.extract(waiting.begin()).mapped());
    channels_.send(peer, lane, std::move(frames.front()));
    frames.pop_front();
    moved = true;
  }
  return moved;
}

bool RpcService::receive(int peer, int lane) {
  const std::size_t frames = channels_.available(peer, lane);
  std::optional<Arriving>& arriving = line(peer, lane).arriving;
  for (std::size_t i = 0; i < frames; ++i) {
    const Buffer frame = channels_.take(peer, lane);
    if (!arriving) {
      arriving = begin(frame, peer, lane);
    } else if (frame.on_device() ||
               frame.size() > arriving->preamble.body_size - arriving->received) {
      throw DecodeError(cat("rank ", peer, " sent a message that is longer than it announced"));
    } else {
      Buffer& body = arriving->message.body;
      if (frame.size() == arriving->preamble.body_size) {
        body = frame;
      } else if (!arriving->refused) {
        if (arriving->received == 0) body = allocate(arriving->preamble.body_size);
        std::ranges::copy(frame.bytes(), body.data() + arriving->received);
      }
      arriving->received += frame.size();
    }
    if (arriving->received < arriving->preamble.body_size) continue;
    Arriving whole = *std::exchange(arriving, std::nullopt);
    lane == kRequests ? serve(peer, std::move(whole)) : conclude(peer, std::move(whole));
  }
  return frames > 0;
}

RpcService::Arriving RpcService::begin(const Buffer& frame, int peer, int lane) {
  ByteReader reader(frame.on_device() ? std::span<const std::byte>() : frame.bytes(), "request");
  Arriving arriving{reader.get<Preamble>()};
  arriving.message.header.assign(reader.rest().begin(), reader.rest().end());
  std::uint64_t& address = arriving.preamble.address;
  if (const Call* call = calls_.find(arriving.preamble.call, peer); lane == kAnswers && call)
    address = call->caller;
  if (lane == kRequests && make_handler_ && !handlers_.contains(address)) {
    if (auto made = make_handler_(address)) handlers_.emplace(address, std::move(made));
  }
  const auto handler = handlers_.find(address);
  arriving.refused =
      handler == handlers_.end() || arriving.preamble.body_size > handler->second->largest_body();
  return arriving;
}

void RpcService::serve(int peer, Arriving request) {
  const Answer answer = [this, peer, preamble = request.preamble](Message message,
                                                                  const std::exception_ptr& error) {
    if (error) {
      ByteWriter writer;
      put_error(writer, error, rank_);
      message = {writer.take()};
    }
    queue(peer, kAnswers, {preamble.call, preamble.address, 0, error != nullptr}, message);
  };
  try {
    const auto found = handlers_.find(request.preamble.address);
    if (found == handlers_.end()) throw Error("what it was meant for no longer exists there");
    if (request.refused) throw Error("it is too large");
    const std::shared_ptr<Handler> handler = found->second;
    handler->serve(peer, std::move(request.message), answer);
  } catch (const std::exception& error) {
    answer({}, std::make_exception_ptr(MismatchError(
                   cat("rank ", rank_, " refused a request of rank ", peer, ": ", error.what()))));
  }
}

void RpcService::conclude(int peer, Arriving answer) {
  if (calls_.find(answer.preamble.call, peer) == nullptr) return;  // It came too late.
  std::exception_ptr error;
  if (answer.preamble.failed != 0) {
    ByteReader reader(answer.message.header, "answer");
    error = get_error(reader);
  } else if (answer.refused) {
    error = std::make_exception_ptr(DecodeError(cat("rank ", peer, "'s answer is too large")));
  }
  calls_.take(answer.preamble.call).done(error ? Message() : std::move(answer.message), error);
}

void RpcService::on_peer_closed(int peer) {
  for (const int lane : {kAnswers, kRequests}) line(peer, lane) = {};
  calls_.end_if([peer](const Call& call) { return call.peer == peer; },
                [&](const Call& call) { call.done({}, loss_of(peer)); });
  if (closed_peers_[peer]) return;
  closed_peers_[peer] = true;
  for (const auto& [address, handler] : std::map(handlers_)) handler->on_departure(peer);
}

void RpcService::expire(Duration last_progress, Duration timeout) {
  for (const auto& [id, call] : calls_.all()) {
    const Duration waited = loop_.now() - std::max(last_progress, call.due);
    if (waited < timeout || call.peer == rank_ || channels_.departure(call.peer)) continue;
    channels_.disconnect(call.peer, cat("it has not answered for ", describe(timeout)));
    wake_();
  }
}

bool RpcService::idle() const {
  return std::ranges::all_of(handlers_, [](const auto& entry) { return entry.second->idle(); }) &&
         std::ranges::all_of(queues_, [](const PeerQueue& line) {
           return line.outgoing.empty() && line.waiting.empty();
         });
}

void RpcService::stop(const std::exception_ptr& error) {
  if (error_) return;
  error_ = error;
  calls_ = {};
  queues_.clear();
  make_handler_ = nullptr;
  for (const auto& [address, handler] : std::exchange(handlers_, {})) handler->on_stop(error);
}

}  // namespace thinwire
