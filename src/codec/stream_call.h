#pragma once

#include <memory>
#include <string>

#include "codec/residual.h"
#include "thinwire/codec/streams.h"

namespace thinwire {

/// One operation's turn on one stream. Unless it is committed, the stream stays as it was.
class StreamCall {
 public:
  struct Options {
    std::size_t count = 0;  ///< Values in the tensor.
    std::optional<FeedbackOptions> feedback;
    float loss_scale = 1;
  };

  /// Takes the next turn. Throws `std::invalid_argument` if the residual is for another length.
  StreamCall(const Streams& streams, const std::string& key, Options options);
  ~StreamCall();
  StreamCall(const StreamCall&) = delete;
  StreamCall& operator=(const StreamCall&) = delete;

  /// The seed of this call's random numbers, for this rank and one of its hops.
  std::uint64_t seed(int hop) const;

  /// Whether this call needs the residual that `earlier` will leave.
  bool follows(const StreamCall& earlier) const;
  /// Fetches the residual. The calls that this one follows must have ended.
  void open();
  /// Empty without feedback. The operation must fill or `carry_over` every value of `after`.
  const Feedback& feedback() const { return feedback_; }

  /// Counts the call, and takes the new residual if it and the result are `finite`.
  void commit(bool finite);

 private:
  struct Stream;
  friend class Streams;

  std::shared_ptr<Streams::State> state_;
  Stream* stream_;  // Null once committed.
  Options options_;
  std::uint64_t seed_;
  std::shared_ptr<Residual> next_;
  Feedback feedback_;
};

}  // namespace thinwire
