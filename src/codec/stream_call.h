#pragma once

#include <memory>
#include <string>

#include "codec/low_rank/remainder.h"
#include "thinwire/codec/streams.h"

namespace thinwire {

/// One operation's turn on one stream. Unless it is committed, the stream stays as it was.
class StreamCall {
 public:
  struct Options {
    static Options of(const Codec& codec, std::size_t count, float loss_scale, int device) {
      const LowRankOptions* low_rank = codec.low_rank();
      return {count, codec.feedback(), loss_scale, low_rank != nullptr ? low_rank->columns : 0,
              device};
    }

    std::size_t count = 0;  ///< Values in the tensor.
    std::optional<FeedbackOptions> feedback;
    float loss_scale = 1;
    std::size_t columns = 0;  ///< Of the matrix, in a call of "lowrank".
    int device = -1;          ///< Where the residual is to be.
  };

  /// What a call of "lowrank" needs besides. On the host it has no `feedback().after`.
  struct LowRank {
    std::uint64_t seed = 0;                             ///< Equal on all ranks.
    std::shared_ptr<const low_rank::Remainder> before;  ///< Unless `feedback().before` serves.
    std::shared_ptr<low_rank::Remainder> after;
    std::shared_ptr<const low_rank::Matrix> qt;  ///< The last call's, to be replaced by this one's.
    bool finite = true;
  };

  /// What "lowrank", with its columns known, comes to in the stream's next call: "none" during the
  /// warm-up. Throws `std::invalid_argument` if the stream's state is for another matrix.
  static Codec next_codec(const Streams& streams, const std::string& key, const Codec& low_rank,
                          std::size_t count);

  /// Takes the next turn. Throws `std::invalid_argument` if the residual is for another length.
  StreamCall(const Streams& streams, const std::string& key, Options options);
  ~StreamCall();
  StreamCall(const StreamCall&) = delete;
  StreamCall& operator=(const StreamCall&) = delete;

  /// How many calls came before this one.
  std::uint64_t turn() const { return turn_; }
  /// The seed of this call's random numbers, for this rank and one of its hops.
  std::uint64_t seed(int hop) const;

  /// Whether this call needs the state that `earlier` will leave.
  bool follows(const StreamCall& earlier) const;
  /// Fetches the residual. The calls that this one follows must have ended.
  void open();
  /// Empty without feedback. The operation must fill or `carry_over` every value of `after`.
  const Feedback& feedback() const { return feedback_; }

  LowRank& low_rank() { return low_rank_; }

  /// Counts the call, and takes the new residual if it and the result are `finite`. If they are
  /// not, a call of "lowrank" does not even count.
  void commit(bool finite);

 private:
  struct Stream;
  friend class Streams;

  bool factored() const { return options_.columns != 0; }
  bool leaves_remainder() const { return factored() && options_.device < 0; }
  low_rank::MatrixShape matrix() const {
    return {options_.count / options_.columns, options_.columns};
  }

  std::shared_ptr<Streams::State> state_;
  Stream* stream_;  // Null once committed.
  Options options_;
  std::uint64_t turn_;
  std::uint64_t seed_;
  std::shared_ptr<Residual> before_;
  std::shared_ptr<Residual> next_;
  LowRank low_rank_;
  Feedback feedback_;
};

}  // namespace thinwire
