#pragma once

#include <deque>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "codec/stream_call.h"
#include "thinwire/collective/group.h"

namespace thinwire {

/// A message's place in a collective. Each has a window of its own, so that results can always
/// flow back, however many contributions are waiting.
enum Lane : std::uint8_t { kDescriptions, kContributions, kResults };

/// A loop over chunks. Each turn takes one message from every rank in `from`, and sends what
/// `run` returns to every rank in `to`. Within an operation, no two stages share a queue.
struct Stage {
  std::vector<int> from;
  Lane in = kContributions;
  std::vector<int> to;
  Lane out = kContributions;
  std::size_t turns = 0;
  std::function<Buffer(std::span<const Buffer> messages, const BufferPool&)> run;

  std::size_t done = 0;
};

/// A part, with its codecs chosen.
struct Request {
  /// Runs the policies, which are the caller's code: so not under any lock.
  Request(Part part, std::size_t position, const std::optional<Policy>& reply_codec = {});

  TensorView x;
  std::optional<TensorView> out;
  std::string key;
  Codec codec;
  Codec reply;
};

/// A request, checked and with its defaults filled in.
struct Member {
  Member(Request request, const Streams& streams, StreamCall::Options stream)
      : x(std::move(request.x)),
        out(request.out.value_or(x)),
        codec(std::move(request.codec)),
        reply(std::move(request.reply)),
        call(streams, request.key, stream) {}

  TensorView x;
  TensorView out;
  Codec codec;
  Codec reply;
  StreamCall call;
  bool finite = true;  ///< Followed only where there is a residual to protect.
};

/// One rank's share of a collective, as data for the scheduler. It must not move: its stages refer
/// to its members.
struct Operation {
  /// What all ranks must agree on. A first line for the operation, then one for each tensor.
  std::string description;
  std::deque<Member> members;
  std::vector<Stage> stages;
};

}  // namespace thinwire
