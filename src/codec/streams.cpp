#include "thinwire/codec/streams.h"

#include <algorithm>
#include <mutex>
#include <stdexcept>

#include "codec/stream_call.h"
#include "codec/stream_state.h"
#include "core/random.h"
#include "core/text.h"

namespace thinwire {
namespace {

using low_rank::MatrixShape;
using StreamStates = std::map<std::string, StreamState>;

std::string of_key(const std::string& key) {
  return key.empty() ? "" : cat(" of '", printable(key), "'");
}

}  // namespace

struct StreamCall::Stream {
  void end_call() {
    if (--running > 0) return;
    running_count = 0;
    running_matrix = {};
  }

  StreamState record;
  // The last residual but one, to be written over unless a mark still holds it.
  std::shared_ptr<Residual> spare;
  std::shared_ptr<low_rank::Remainder> spare_remainder;
  std::uint64_t running = 0;
  std::size_t running_count = 0;  // The length that running calls with feedback have.
  MatrixShape running_matrix;
};

struct Streams::State {
  State(std::uint64_t seed, Owner owner) : seed(seed), owner(owner) {}

  StreamStates records() const {
    StreamStates copy;
    for (const auto& [key, stream] : streams) {
      if (stream.record.calls > 0) copy.emplace(key, stream.record);
    }
    return copy;
  }

  void check_idle() const {
    if (std::ranges::any_of(streams, [](const auto& entry) { return entry.second.running > 0; })) {
      throw std::invalid_argument("wait for running operations before replacing their state");
    }
  }

  void replace(std::uint64_t new_seed, const StreamStates& records) {
    const std::lock_guard lock(mutex);
    check_idle();
    seed = new_seed;
    streams.clear();
    for (const auto& [key, record] : records) streams[key].record = record;
  }

  std::mutex mutex;
  std::uint64_t seed;
  const Owner owner;
  std::map<std::string, StreamCall::Stream> streams;
};

struct Streams::Mark::Saved {
  std::uint64_t seed;
  Owner owner;
  StreamStates records;
};

Streams::Streams(std::uint64_t seed, int rank, int size)
    : state_(std::make_shared<State>(seed, Owner{rank, size})) {}

std::uint64_t Streams::seed() const {
  const std::lock_guard lock(state_->mutex);
  return state_->seed;
}

bool Streams::belongs_to(int rank, int size) const { return state_->owner == Owner{rank, size}; }

Streams::Mark Streams::mark() const {
  const std::lock_guard lock(state_->mutex);
  Mark mark;
  mark.saved_ =
      std::make_shared<Mark::Saved>(Mark::Saved{state_->seed, state_->owner, state_->records()});
  return mark;
}

std::vector<float> Streams::residual(const std::string& key) const {
  const Mark now = mark();
  const auto found = now.saved_->records.find(key);
  if (found == now.saved_->records.end()) return {};
  const auto residual = Residual::moved(found->second.settled_residual(), -1, /*widen=*/true);
  if (!residual) return {};
  return {residual->floats(), residual->floats() + residual->count()};
}

void Streams::rewind(const Mark& mark) { state_->replace(mark.saved_->seed, mark.saved_->records); }

void Streams::rewind_keys(const Mark& mark, const std::vector<std::string>& keys) {
  const StreamStates& records = mark.saved_->records;
  const std::lock_guard lock(state_->mutex);
  state_->check_idle();
  for (const std::string& key : keys)
    state_->streams[key].record = records.contains(key) ? records.at(key) : StreamState();
}

StateDict Streams::Mark::state_dict() const {
  StateDict state{.seed = saved_->seed};
  for (const auto& [key, record] : saved_->records) {
    state.streams.emplace(key, write_stream_state(record, saved_->owner));
  }
  return state;
}

void Streams::load_state_dict(const StateDict& state, bool residuals) {
  StreamStates records;
  for (const auto& [key, bytes] : state.streams) {
    auto [record, owner] = read_stream_state(bytes);
    if (!residuals) record = {.calls = record.calls};
    if (record.residual && owner != state_->owner) {
      throw std::invalid_argument(
          cat("the residual of '", printable(key), "' belongs to rank ", owner.rank, " of ",
              owner.size, ", and this is rank ", state_->owner.rank, " of ", state_->owner.size,
              ": load each rank's own state, or pass residuals=False to start them from zero"));
    }
    records.emplace(key, std::move(record));
  }
  state_->replace(state.seed, records);
}

Codec StreamCall::next_codec(const Streams& streams, const std::string& key, const Codec& low_rank,
                             std::size_t count) {
  const std::lock_guard lock(streams.state_->mutex);
  const Stream& stream = streams.state_->streams[key];
  const MatrixShape known = stream.record.qt ? stream.record.matrix : stream.running_matrix;
  const MatrixShape given = MatrixShape::of(low_rank, count);
  if (known != MatrixShape() && known != given && low_rank.remembers()) {
    throw std::invalid_argument(cat("the low-rank state", of_key(key), " is for a matrix of ",
                                    known.rows, " x ", known.columns,
                                    ", and this tensor is one of ", given.rows, " x ",
                                    given.columns, ": each tensor needs a stream of its own"));
  }
  return stream.record.calls + stream.running < low_rank.low_rank()->warmup ? Codec() : low_rank;
}

StreamCall::StreamCall(const Streams& streams, const std::string& key, Options options)
    : state_(streams.state_), options_(options) {
  const std::lock_guard lock(state_->mutex);
  stream_ = &state_->streams[key];
  if (options.feedback) {
    const StreamState& record = stream_->record;
    const std::size_t expected = record.residual    ? record.residual->count()
                                 : record.remainder ? record.remainder->matrix().count()
                                                    : stream_->running_count;
    if (expected != 0 && expected != options.count) {
      throw std::invalid_argument(cat("the residual", of_key(key), " has ", expected,
                                      " values, and this tensor has ", options.count,
                                      ": each tensor needs a stream of its own"));
    }
    stream_->running_count = options.count;
  }
  if (factored()) stream_->running_matrix = matrix();
  turn_ = stream_->record.calls + stream_->running++;
  seed_ = random_word(random_word(random_word(state_->seed, hash(key)), turn_), state_->owner.rank);
}

StreamCall::~StreamCall() {
  if (stream_ == nullptr) return;
  const std::lock_guard lock(state_->mutex);
  stream_->end_call();
}

std::uint64_t StreamCall::seed(int hop) const { return random_word(seed_, hop); }

bool StreamCall::follows(const StreamCall& earlier) const {
  return (options_.feedback || factored()) && stream_ == earlier.stream_;
}

void StreamCall::open() {
  const bool feeds_back = options_.feedback && options_.count > 0;
  if (!feeds_back && !factored()) return;
  const std::lock_guard lock(state_->mutex);
  const StreamState& record = stream_->record;
  if (factored()) {
    low_rank_.seed = random_word(state_->seed, record.calls);
    if (record.matrix == matrix()) low_rank_.qt = record.qt;
  }
  if (leaves_remainder()) {
    low_rank_.after = std::move(stream_->spare_remainder);
    if (low_rank_.after.use_count() != 1 || low_rank_.after->matrix() != matrix()) {
      low_rank_.after = std::make_shared<low_rank::Remainder>(matrix());
    }
  } else {
    const FeedbackOptions form = options_.feedback.value_or(FeedbackOptions());
    next_ = std::move(stream_->spare);
    if (next_.use_count() != 1 || next_->count() != options_.count || next_->bits() != form.bits ||
        next_->device() != options_.device) {
      next_ = std::make_shared<Residual>(options_.count, form.bits, options_.device);
    }
    feedback_ = {.after = next_->operand(), .beta = form.beta};
  }
  if (!feeds_back) return;

  feedback_.gain = options_.loss_scale / record.loss_scale;
  if (leaves_remainder() && record.remainder) {
    low_rank_.before = record.remainder;
    return;
  }
  // A policy may have changed the codec since, or the state may have been loaded.
  before_ = Residual::moved(record.settled_residual(), options_.device, /*widen=*/factored());
  if (before_) feedback_.before = before_->operand();
}

void StreamCall::commit(bool finite) {
  const std::lock_guard lock(state_->mutex);
  StreamState& record = stream_->record;
  finite = finite && low_rank_.finite;
  if (finite || !factored()) ++record.calls;
  if (finite && low_rank_.qt) {
    record.matrix = matrix();
    record.qt = std::move(low_rank_.qt);
  }
  if (finite && options_.feedback && options_.count > 0) {
    std::swap(record.residual, next_);
    std::swap(record.remainder, low_rank_.after);
    record.loss_scale = options_.loss_scale;
    const std::uint64_t reset = options_.feedback->reset;
    if (++record.age >= reset && reset != 0) {
      record = {.calls = record.calls, .matrix = record.matrix, .qt = record.qt};
    }
  }
  before_.reset();
  low_rank_.before.reset();
  if (next_ || low_rank_.after) {  // Only the form that this call used is worth keeping.
    stream_->spare = leaves_remainder() ? nullptr : std::move(next_);
    stream_->spare_remainder = leaves_remainder() ? std::move(low_rank_.after) : nullptr;
  }
  stream_->end_call();
  stream_ = nullptr;
}

}  // namespace thinwire
