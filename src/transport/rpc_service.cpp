#include "transport/rpc_service.h"

#include <algorithm>
#include <utility>

#include "core/shared_error.h"

namespace thinwire {
namespace {

constexpr std::size_t kMaxPooledBytes = std::size_t{4} << 20;

// Frames are large, since a payload that fits in one frame needs no copy to reassemble. The limit
// is lower for shared memory, which takes no larger frame.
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

// This does not use the engine's pool, whose buffers each take a whole chunk.
Buffer RpcService::allocate(std::size_t size) {
  static const BufferPool& pool = *new BufferPool;
  return size <= kMaxPooledBytes ? pool.allocate(size) : Buffer::of_size(size);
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

void RpcService::call(Route route, const Message& request, Duration timeout,
                      ResponseCallback on_response) {
  const auto id =
      calls_.add({route.peer, loop_.now() + timeout, std::move(on_response), route.from});
  enqueue(route.peer, kRequests, {id, route.to}, request);
}

// A keepalive is a response whose id matches no call.
void RpcService::send_keepalive(int peer) { enqueue(peer, kResponses, {UINT64_MAX}, {}); }

void RpcService::enqueue(int peer, int channel, Preamble preamble, const Message& message) {
  preamble.payload_size = message.payload.size();
  std::deque<Buffer> frames{
      channels_.pool().copy(ByteWriter().put(preamble).put_bytes(message.header).bytes())};
  for (Buffer rest = message.payload; rest.size() > 0; rest = rest.after(frames.back().size())) {
    frames.push_back(rest.first(peer == rank_ ? rest.size() : std::min(rest.size(), frame_bytes_)));
  }
  peer_queue(peer, channel).waiting.emplace(message.priority, std::move(frames));
  wake_();
}

bool RpcService::pump() {
  bool moved = false;
  for (int peer = 0; !queues_.empty() && peer < size_; ++peer) {
    for (const int channel : {kResponses, kRequests}) moved |= receive(peer, channel);
    for (const int channel : {kResponses, kRequests}) moved |= send(peer, channel);
    if (channels_.departure(peer)) on_peer_closed(peer);
  }
  return moved;
}

bool RpcService::send(int peer, int channel) {
  auto& [frames, waiting, incoming] = peer_queue(peer, channel);
  bool moved = false;
  while (!(frames.empty() && waiting.empty()) && channels_.can_send(peer, channel)) {
    if (frames.empty()) frames = std::move(waiting.extract(waiting.begin()).mapped());
    channels_.send(peer, channel, std::move(frames.front()));
    frames.pop_front();
    moved = true;
  }
  return moved;
}

bool RpcService::receive(int peer, int channel) {
  const std::size_t frames = channels_.available(peer, channel);
  std::optional<IncomingMessage>& incoming = peer_queue(peer, channel).incoming;
  for (std::size_t i = 0; i < frames; ++i) {
    const Buffer frame = channels_.take(peer, channel);
    if (!incoming) {
      incoming = parse_first_frame(frame, peer, channel);
    } else if (frame.on_device() ||
               frame.size() > incoming->preamble.payload_size - incoming->received) {
      throw DecodeError(cat("rank ", peer, " sent a message that is longer than it announced"));
    } else {
      Buffer& payload = incoming->message.payload;
      if (frame.size() == incoming->preamble.payload_size) {
        payload = frame;
      } else if (!incoming->refused) {
        if (incoming->received == 0) payload = allocate(incoming->preamble.payload_size);
        std::ranges::copy(frame.bytes(), payload.data() + incoming->received);
      }
      incoming->received += frame.size();
    }
    if (incoming->received < incoming->preamble.payload_size) continue;
    IncomingMessage complete = *std::exchange(incoming, std::nullopt);
    channel == kRequests ? serve(peer, std::move(complete))
                         : finish_call(peer, std::move(complete));
  }
  return frames > 0;
}

RpcService::IncomingMessage RpcService::parse_first_frame(const Buffer& frame, int peer,
                                                          int channel) {
  ByteReader reader(frame.on_device() ? std::span<const std::byte>() : frame.bytes(), "request");
  IncomingMessage incoming{reader.get<Preamble>()};
  incoming.message.header.assign(reader.rest().begin(), reader.rest().end());
  std::uint64_t& address = incoming.preamble.address;
  if (const Call* call = calls_.find(incoming.preamble.call, peer); channel == kResponses && call)
    address = call->caller;
  if (channel == kRequests && make_handler_ && !handlers_.contains(address)) {
    if (auto made = make_handler_(address)) handlers_.emplace(address, std::move(made));
  }
  const auto handler = handlers_.find(address);
  incoming.refused = handler == handlers_.end() ||
                     incoming.preamble.payload_size > handler->second->max_payload_size();
  return incoming;
}

void RpcService::serve(int peer, IncomingMessage request) {
  const ResponseCallback respond = [this, peer, preamble = request.preamble](
                                       Message message, const std::exception_ptr& error) {
    if (error) {
      ByteWriter writer;
      put_error(writer, error, rank_);
      message = {writer.take()};
    }
    enqueue(peer, kResponses, {preamble.call, preamble.address, 0, error != nullptr}, message);
  };
  try {
    const auto found = handlers_.find(request.preamble.address);
    if (found == handlers_.end()) throw Error("what it was meant for no longer exists there");
    if (request.refused) throw Error("it is too large");
    const std::shared_ptr<Handler> handler = found->second;
    handler->serve(peer, std::move(request.message), respond);
  } catch (const std::exception& error) {
    respond({}, std::make_exception_ptr(MismatchError(
                    cat("rank ", rank_, " refused a request of rank ", peer, ": ", error.what()))));
  }
}

void RpcService::finish_call(int peer, IncomingMessage response) {
  if (calls_.find(response.preamble.call, peer) == nullptr) return;  // The call has already ended.
  std::exception_ptr error;
  if (response.preamble.failed != 0) {
    ByteReader reader(response.message.header, "answer");
    error = get_error(reader);
  } else if (response.refused) {
    error = std::make_exception_ptr(DecodeError(cat("rank ", peer, "'s answer is too large")));
  }
  calls_.take(response.preamble.call).done(error ? Message() : std::move(response.message), error);
}

void RpcService::on_peer_closed(int peer) {
  for (const int channel : {kResponses, kRequests}) peer_queue(peer, channel) = {};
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
         std::ranges::all_of(queues_, [](const PeerQueue& queue) {
           return queue.outgoing.empty() && queue.waiting.empty();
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
