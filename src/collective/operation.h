#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "codec/stream_call.h"
#include "core/activity.h"
#include "thinwire/collective/group.h"

namespace thinwire {

/// A message's place in an operation. Each has a window of its own, so that results can always flow
/// back, however many contributions are waiting, sends pass collectives by, and the next
/// operation need not wait for this one's second reduction.
enum Lane : std::uint8_t {
  kDescriptions,
  kContributions,
  kResults,
  kDirect,
  kSecondContributions,
  kSecondResults,
  kNeighbours
};

class DeviceChunk;

struct Outcome {
  // NOLINTNEXTLINE(google-explicit-*)
  Outcome(Buffer message, std::shared_ptr<DeviceChunk> pending = nullptr)
      : message(std::move(message)), pending(std::move(pending)) {}

  Buffer message;
  std::shared_ptr<DeviceChunk> pending;  ///< The turn's work that a device has yet to do, if any.
};

/// A loop over chunks. Each turn takes one message from every rank in `from`, and sends what `run`
/// returns to every rank in `to`.
struct Leg {
  bool exhausted() const { return done == turns; }
  bool finished() const { return sent == turns; }

  std::vector<int> from;
  Lane in = kContributions;
  std::vector<int> to;
  Lane out = kContributions;
  std::size_t turns = 0;
  std::function<Outcome(std::span<const Buffer> messages, const BufferPool&)> run;
  const char* activity = "check";  ///< What the timeline calls a turn.

  std::size_t done = 0;
  std::size_t sent = 0;  ///< It lags while a device is at work.
};

/// Legs that take their turns in rotation, and so may share queues. Of two stages that share one,
/// the later waits until the earlier has finished.
struct Stage {
  bool exhausted() const { return std::ranges::all_of(legs, &Leg::exhausted); }
  bool finished() const { return std::ranges::all_of(legs, &Leg::finished); }
  /// The one whose turn it is, while the stage is not exhausted.
  Leg& current() {
    while (legs[turn % legs.size()].exhausted()) ++turn;
    return legs[turn % legs.size()];
  }

  std::vector<Leg> legs;
  /// Whether it waits for all earlier stages, and all later ones for it, whatever their queues.
  bool fence = false;
  std::size_t turn = 0;
  std::vector<std::pair<Leg*, Outcome>> unsent;  ///< The oldest first.
};

/// A part, with its codecs chosen.
struct Request {
  /// Runs the policies, which are the caller's code: so not under any lock.
  Request(Part part, std::size_t position, const ReduceOptions& options = {});

  TensorView x;
  std::optional<TensorView> out;
  std::string key;
  Codec codec;
  Codec reply;
  Codec local;
};

/// Which of an operation's stages carry a member.
enum class Cargo : std::uint8_t {
  kValues,
  kMatrix,  ///< None do: other members stand in for it, as under "lowrank".
  kLeftFactor,
  kRightFactor,
};

/// A request, checked and with its defaults filled in.
struct Member {
  /// Where the payloads of a matrix's pieces lie, in a member that stands in for it.
  struct Payloads {
    std::vector<Range> sent;
    std::vector<Range> received;
  };

  Member(Request request, const Streams& streams, StreamCall::Options stream)
      : x(std::move(request.x)),
        out(request.out.value_or(x)),
        codec(std::move(request.codec)),
        reply(std::move(request.reply)),
        local(std::move(request.local)),
        call(streams, request.key, stream) {}

  /// The caller's own tensors.
  const TensorView& given_x() const { return given ? given->first : x; }
  const TensorView& given_out() const { return given ? given->second : out; }

  TensorView x;
  TensorView out;
  std::optional<std::pair<TensorView, TensorView>> given;  ///< If those two stand in for others.
  Codec codec;
  Codec reply;
  Codec local;
  StreamCall call;
  Cargo cargo = codec.low_rank() != nullptr ? Cargo::kMatrix : Cargo::kValues;
  std::optional<Payloads> payloads;
  /// Whether its stream's residual is a copy of the sender's tensor, which sender and receivers all
  /// keep. Then it is the difference from that copy that is sent, and stored by adding it there.
  bool differential = false;
  bool two_level = false;  ///< Whether `local` is in use.
  bool writes = true;
  bool finite = true;  ///< Followed only where there is a residual to protect.
};

/// Operations on one track use the same queues, and end in order. Tracks are independent.
struct Track {
  static Track neighbours() { return {1}; }
  static Track sends_to(int peer) { return {2 + 2 * peer}; }
  static Track receives_from(int peer) { return {3 + 2 * peer}; }
  static std::size_t count(int group_size) { return 2 + 2 * group_size; }

  bool collective() const { return number == 0; }

  int number = 0;
};

class DeviceWork;

/// One rank's share of an operation, as data for the scheduler. It must not move: its stages refer
/// to its members.
struct Operation {
  /// A first line for the operation, then one for each tensor. In a collective, all ranks must
  /// agree on it.
  std::string description;
  std::string key;  ///< Of its first tensor, for the timeline.
  Track track;
  /// Whether the next among neighbours is part of the same call. Their streams advance together.
  bool continued = false;
  trace::Activity activity;
  /// Optional, and called on the event loop. The second is called only after a success.
  std::function<bool()> may_begin;
  std::function<void()> on_end;
  std::deque<Member> members;
  std::vector<Stage> stages;
  std::shared_ptr<DeviceWork> device;  ///< Last, as it waits for the work that uses the rest.
};

}  // namespace thinwire
