#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace thinwire {

/// Codec state that can be saved: for each key, a versioned record.
struct StateDict {
  std::uint64_t seed = 0;
  std::map<std::string, std::vector<std::byte>> streams;
};

/// What codecs remember between calls. A *stream* is the successive values of one tensor, named by
/// a key; it has a count of completed calls, which picks the next random numbers, and under error
/// feedback a residual. "lowrank" adds its last factor. A stream advances only when an operation
/// succeeds.
///
/// Copies share the same state, and any thread may use them.
class Streams {
 public:
  /// A moment to return to. Taking one copies no residual.
  class Mark {
   public:
    StateDict state_dict() const;

   private:
    Mark() = default;
    friend class Streams;
    struct Saved;
    std::shared_ptr<const Saved> saved_;
  };

  /// `rank` and `size` say whose residuals these are: nobody else's can be loaded.
  explicit Streams(std::uint64_t seed = 0, int rank = 0, int size = 1);

  std::uint64_t seed() const;
  bool belongs_to(int rank, int size) const;

  /// The state after the last completed call.
  StateDict state_dict() const { return mark().state_dict(); }
  /// Replaces all state, or throws and changes nothing. With `residuals` false it takes only the
  /// counts, which suit any rank of any group.
  void load_state_dict(const StateDict& state, bool residuals = true);

  /// What feedback has yet to send of a tensor, in row-major order. Empty stands for zeros.
  std::vector<float> residual(const std::string& key = "") const;

  /// Lets several operations count as one step, to be undone together if any of them overflows.
  Mark mark() const;
  void rewind(const Mark& mark);
  /// Rewinds only these streams, such as those whose last result was discarded.
  void rewind_keys(const Mark& mark, const std::vector<std::string>& keys);

 private:
  friend class StreamCall;
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace thinwire
