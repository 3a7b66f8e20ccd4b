#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "codec/stream_call.h"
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
  kSecondResults
};

/// A loop over chunks. Each turn takes one message from every rank in `from`, and sends what `run`
/// returns to every rank in `to`.
struct Leg {
  bool finished() const { return done == turns; }

  std::vector<int> from;
  Lane in = kContributions;
  std::vector<int> to;
  Lane out = kContributions;
  std::size_t turns = 0;
  std::function<Buffer(std::span<const Buffer> messages, const BufferPool&)> run;

  std::size_t done = 0;
};

/// Legs that take their turns in rotation, and so may share queues. Of two stages that share one,
/// the later waits until the earlier has finished.
struct Stage {
  bool finished() const { return std::ranges::all_of(legs, &Leg::finished); }
  /// The one whose turn it is, while the stage is not finished.
  Leg& current() {
    while (legs[turn % legs.size()].finished()) ++turn;
    return legs[turn % legs.size()];
  }

  std::vector<Leg> legs;
  /// Whether it waits for all earlier stages, and all later ones for it, whatever their queues.
  bool fence = false;
  std::size_t turn = 0;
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
  kMatrix,  ///< None do: it is under "lowrank", and other members stand in for it.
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

  TensorView x;
  TensorView out;
  Codec codec;
  Codec reply;
  Codec local;
  StreamCall call;
  Cargo cargo = codec.low_rank() != nullptr ? Cargo::kMatrix : Cargo::kValues;
  std::optional<Payloads> payloads;
  bool two_level = false;  ///< Whether `local` is in use.
  bool writes = true;
  bool finite = true;  ///< Followed only where there is a residual to protect.
};

/// Operations on one track use the same queues, and end in order. Tracks are independent.
struct Track {
  static Track sends_to(int peer) { return {1 + 2 * peer}; }
  static Track receives_from(int peer) { return {2 + 2 * peer}; }
  static std::size_t count(int group_size) { return 1 + 2 * group_size; }

  bool collective() const { return number == 0; }

  int number = 0;
};

/// One rank's share of an operation, as data for the scheduler. It must not move: its stages refer
/// to its members.
struct Operation {
  /// A first line for the operation, then one for each tensor. In a collective, all ranks must
  /// agree on it.
  std::string description;
  Track track;
  std::deque<Member> members;
  std::vector<Stage> stages;
};

}  // namespace thinwire
