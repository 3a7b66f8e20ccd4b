// Implements `Streams` (thinwire/codec/streams.h) and `StreamCall` (stream_call.h).

#include "thinwire/codec/streams.h"

#include <algorithm>
#include <mutex>
#include <stdexcept>

#include "codec/arrays.h"
#include "codec/gpu/memory.h"
#include "codec/stream_call.h"
#include "codec/stream_state.h"
#include "core/random.h"
#include "core/require.h"
#include "core/text.h"

namespace thinwire {
namespace {

using low_rank::MatrixShape;
using StreamStates = std::map<std::string, StreamState>;

std::string describe_key(const std::string& key) {
  return key.empty() ? "" : cat(" of '", printable(key), "'");
}

}  // namespace

// One stream's committed state, and what is known about its calls in flight.
struct StreamCall::Stream {
  void end_call() {
    if (--in_flight > 0) return;
    in_flight_length = 0;
    in_flight_matrix = {};
  }

  // Throws unless the stream has no residual yet, or one of `count` values.
  void check_length(const std::string& key, std::size_t count) const {
    const std::size_t expected = committed.residual ? committed.residual->count()
                                 : committed.lazy_residual
                                     ? committed.lazy_residual->matrix().count()
                                     : in_flight_length;
    if (expected != 0 && expected != count) {
      throw std::invalid_argument(cat("the residual", describe_key(key), " has ", expected,
                                      " values, and this tensor has ", count,
                                      ": each tensor needs a stream of its own"));
    }
  }

  StreamState committed;
  // The previous residual. The next call reuses its memory, unless a `Mark` still holds it.
  std::shared_ptr<Residual> spare;
  std::shared_ptr<low_rank::LazyResidual> spare_lazy_residual;
  std::uint64_t in_flight = 0;  // The number of calls in flight.
  // The tensor length of the calls in flight that have feedback.
  std::size_t in_flight_length = 0;
  MatrixShape in_flight_matrix;  // The shape of the "lowrank" calls in flight.
};

struct Streams::State {
  State(std::uint64_t seed, StateOwner owner) : seed(seed), owner(owner) {}

  StreamStates states() const {
    StreamStates copy;
    for (const auto& [key, stream] : streams) {
      if (stream.committed.calls > 0 || stream.committed.residual)
        copy.emplace(key, stream.committed);
    }
    return copy;
  }

  void check_idle() const {
    if (std::ranges::any_of(streams,
                            [](const auto& entry) { return entry.second.in_flight > 0; })) {
      throw std::invalid_argument("wait for running operations before replacing their state");
    }
  }

  void replace(std::uint64_t new_seed, const StreamStates& states) {
    const std::lock_guard lock(mutex);
    check_idle();
    seed = new_seed;
    streams.clear();
    for (const auto& [key, committed] : states) streams[key].committed = committed;
  }

  std::mutex mutex;
  std::uint64_t seed;
  const StateOwner owner;
  std::map<std::string, StreamCall::Stream> streams;
};

struct Streams::Mark::Saved {
  std::uint64_t seed;
  StateOwner owner;
  StreamStates states;
};

Streams::Streams(std::uint64_t seed, int rank, int size)
    : state_(std::make_shared<State>(seed, StateOwner{rank, size})) {}

std::uint64_t Streams::seed() const {
  const std::lock_guard lock(state_->mutex);
  return state_->seed;
}

bool Streams::belongs_to(int rank, int size) const {
  return state_->owner == StateOwner{rank, size};
}

Streams::Mark Streams::mark() const {
  const std::lock_guard lock(state_->mutex);
  Mark mark;
  mark.saved_ =
      std::make_shared<Mark::Saved>(Mark::Saved{state_->seed, state_->owner, state_->states()});
  return mark;
}

std::vector<float> Streams::residual(const std::string& key) const {
  const Mark snapshot = mark();
  const auto found = snapshot.saved_->states.find(key);
  if (found == snapshot.saved_->states.end()) return {};
  const auto residual = Residual::to_device(found->second.dense_residual(), -1, /*widen=*/true);
  if (!residual) return {};
  return {residual->floats(), residual->floats() + residual->count()};
}

void Streams::set_residual(const TensorView& values, const std::string& key) {
  std::shared_ptr<Residual> residual;
  if (values.count() > 0) {
    require(is_floating(values.dtype()), "a residual has floating-point values");
    residual = std::make_shared<Residual>(values.count(), 32);
    copy_values({residual->floats(), DType::kFloat32, values.shape()}, values);
    require(residual->is_finite(), "a residual must be finite");
  }
  const std::lock_guard lock(state_->mutex);
  StreamCall::Stream& stream = state_->streams[key];
  require(stream.in_flight == 0, "wait for running operations before replacing their state");
  if (residual) stream.check_length(key, residual->count());
  stream.committed.residual = std::move(residual);
  stream.committed.lazy_residual = nullptr;
}

void Streams::skip(const std::string& key) {
  const std::lock_guard lock(state_->mutex);
  ++state_->streams[key].committed.calls;
}

void Streams::rewind(const Mark& mark) { state_->replace(mark.saved_->seed, mark.saved_->states); }

void Streams::rewind_keys(const Mark& mark, const std::vector<std::string>& keys) {
  const StreamStates& states = mark.saved_->states;
  const std::lock_guard lock(state_->mutex);
  state_->check_idle();
  for (const std::string& key : keys)
    state_->streams[key].committed = states.contains(key) ? states.at(key) : StreamState();
}

StateDict Streams::Mark::state_dict() const {
  StateDict state{.seed = saved_->seed};
  for (const auto& [key, committed] : saved_->states) {
    state.streams.emplace(key, write_stream_state(committed, saved_->owner));
  }
  return state;
}

void Streams::load_state_dict(const StateDict& state, bool residuals) {
  StreamStates states;
  for (const auto& [key, bytes] : state.streams) {
    auto [committed, owner] = read_stream_state(bytes);
    if (!residuals) committed = {.calls = committed.calls};
    if (committed.residual && owner != state_->owner) {
      throw std::invalid_argument(
          cat("the residual of '", printable(key), "' belongs to rank ", owner.rank, " of ",
              owner.size, ", and this is rank ", state_->owner.rank, " of ", state_->owner.size,
              ": load each rank's own state, or pass residuals=False to start them from zero"));
    }
    states.emplace(key, std::move(committed));
  }
  state_->replace(state.seed, states);
}

Codec StreamCall::next_codec(const Streams& streams, const std::string& key, const Codec& codec,
                             std::size_t count) {
  const std::lock_guard lock(streams.state_->mutex);
  const Stream& stream = streams.state_->streams[key];
  const MatrixShape expected =
      stream.committed.qt ? stream.committed.matrix : stream.in_flight_matrix;
  const MatrixShape actual = MatrixShape::of(codec, count);
  if (expected != MatrixShape() && expected != actual && codec.remembers()) {
    throw std::invalid_argument(cat("the low-rank state", describe_key(key), " is for a matrix of ",
                                    expected.rows, " x ", expected.columns,
                                    ", and this tensor is one of ", actual.rows, " x ",
                                    actual.columns, ": each tensor needs a stream of its own"));
  }
  return stream.committed.calls + stream.in_flight < codec.low_rank()->warmup ? Codec() : codec;
}

StreamCall::StreamCall(const Streams& streams, const std::string& key, Options options)
    : state_(streams.state_), options_(options) {
  const std::lock_guard lock(state_->mutex);
  stream_ = &state_->streams[key];
  if (options.feedback) {
    stream_->check_length(key, options.count);
    stream_->in_flight_length = options.count;
  }
  if (is_low_rank()) stream_->in_flight_matrix = matrix();
  index_ = stream_->committed.calls + stream_->in_flight++;
  seed_ =
      random_word(random_word(random_word(state_->seed, hash(key)), index_), state_->owner.rank);
}

StreamCall::~StreamCall() {
  if (stream_ == nullptr) return;
  const std::lock_guard lock(state_->mutex);
  stream_->end_call();
}

std::uint64_t StreamCall::seed(int hop) const { return random_word(seed_, hop); }

std::shared_ptr<Residual> StreamCall::take_spare() {
  std::shared_ptr<Residual> spare = std::move(stream_->spare);
  const bool fits = spare.use_count() == 1 && spare->count() == options_.count &&
                    spare->bits() == residual_bits() && spare->device() == options_.device;
  return fits ? spare : nullptr;
}

void StreamCall::reserve(const std::function<DeviceAllocation(std::size_t)>& allocate) {
  if (options_.device < 0 || (!has_feedback() && !is_low_rank())) return;
  keeps_spare_ = !gpu::has_device_allocator();
  std::unique_lock lock(state_->mutex);
  after_ = take_spare();
  // An earlier call that is still in flight will leave its own residual.
  const StreamState committed = stream_->in_flight == 1 ? stream_->committed : StreamState();
  lock.unlock();

  const auto make = [&](int bits, const Residual* values) {
    return std::make_shared<Residual>(options_.count, bits, options_.device,
                                      allocate(Residual::size_of(options_.count, bits)), values);
  };
  if (!after_) after_ = make(residual_bits(), nullptr);
  if (const auto old = has_feedback() ? committed.dense_residual() : nullptr;
      old && old->device() != options_.device) {
    const auto on_host = Residual::to_device(old, -1, /*widen=*/is_low_rank());
    before_ = make(on_host->bits(), on_host.get());
  }
}

void StreamCall::open() {
  if (!has_feedback() && !is_low_rank()) return;
  const std::lock_guard lock(state_->mutex);
  const StreamState& committed = stream_->committed;
  if (is_low_rank()) {
    low_rank_.seed = random_word(state_->seed, committed.calls);
    if (committed.matrix == matrix()) low_rank_.qt = committed.qt;
  }
  if (stores_lazy_residual()) {
    low_rank_.after = std::move(stream_->spare_lazy_residual);
    if (low_rank_.after.use_count() != 1 || low_rank_.after->matrix() != matrix()) {
      low_rank_.after = std::make_shared<low_rank::LazyResidual>(matrix());
    }
  } else {
    if (!after_) after_ = take_spare();
    if (!after_)
      after_ = std::make_shared<Residual>(options_.count, residual_bits(), options_.device);
    feedback_ = {.after = after_->operand(),
                 .beta = options_.feedback.value_or(FeedbackOptions()).beta};
  }
  if (!has_feedback()) return;

  feedback_.gain = options_.loss_scale / committed.loss_scale;
  if (stores_lazy_residual() && committed.lazy_residual) {
    low_rank_.before = committed.lazy_residual;
    return;
  }
  // The residual may need converting: a policy may have changed the codec since the last call, or
  // the state may have been loaded from a checkpoint.
  if (!before_) {
    before_ =
        Residual::to_device(committed.dense_residual(), options_.device, /*widen=*/is_low_rank());
  }
  if (before_) feedback_.before = before_->operand();
}

void StreamCall::commit(bool finite) {
  const std::lock_guard lock(state_->mutex);
  StreamState& committed = stream_->committed;
  finite = finite && low_rank_.finite;
  if (finite || !is_low_rank()) ++committed.calls;
  if (finite && low_rank_.qt) {
    committed.matrix = matrix();
    committed.qt = std::move(low_rank_.qt);
  }
  if (finite && has_feedback()) {
    std::swap(committed.residual, after_);
    std::swap(committed.lazy_residual, low_rank_.after);
    committed.loss_scale = options_.loss_scale;
    const std::uint64_t reset = options_.feedback->reset;
    if (++committed.age >= reset && reset != 0) {
      committed = {.calls = committed.calls, .matrix = committed.matrix, .qt = committed.qt};
    }
  }
  before_.reset();
  low_rank_.before.reset();
  if (after_ || low_rank_.after) {  // Keep a spare only in the form that this call used.
    stream_->spare = stores_lazy_residual() || !keeps_spare_ ? nullptr : std::move(after_);
    stream_->spare_lazy_residual = stores_lazy_residual() ? std::move(low_rank_.after) : nullptr;
  }
  stream_->end_call();
  stream_ = nullptr;
}

}  // namespace thinwire
