#include "thinwire/codec/streams.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <stdexcept>

#include "codec/stream_call.h"
#include "core/bytes.h"
#include "core/random.h"

namespace thinwire {
namespace {

constexpr std::string_view kMagic = "TWS";
constexpr std::uint8_t kVersion = 1;

// A residual is never written once it is in a record, so records are cheap to copy.
struct Record {
  std::uint64_t calls = 0;
  float loss_scale = 1;   // The scale of the values that left the residual.
  std::uint64_t age = 0;  // How many calls have added to it.
  std::shared_ptr<Residual> residual;
};
using Records = std::map<std::string, Record>;

struct Owner {
  std::int32_t rank;
  std::int32_t size;
  bool operator==(const Owner&) const = default;
};

std::vector<std::byte> write_record(const Record& record, Owner owner) {
  Residual none(0, 32);
  Residual& residual = record.residual ? *record.residual : none;
  ByteWriter writer;
  writer.put_bytes(bytes_of(kMagic)).put(kVersion).put(record.loss_scale).put(owner);
  writer.put(record.calls).put(record.age).put<std::uint64_t>(residual.count());
  return writer.put<std::uint64_t>(residual.bits()).put_bytes(residual.bytes()).take();
}

std::pair<Record, Owner> read_record(std::span<const std::byte> bytes) {
  ByteReader reader(bytes, "codec state");
  reader.expect_format(kMagic, kVersion);
  Record record;
  record.loss_scale = reader.get<float>();
  const auto owner = reader.get<Owner>();
  record.calls = reader.get<std::uint64_t>();
  record.age = reader.get<std::uint64_t>();
  const auto count = reader.get<std::uint64_t>();
  const auto bits = reader.get<std::uint64_t>();
  const auto values = reader.rest();
  if (bits != 32 && bits != 8) reader.fail("its residual has neither 32 bits nor 8");
  if (count > kMaxValues || values.size() != Residual::size_of(count, static_cast<int>(bits))) {
    reader.fail("its residual has the wrong length");
  }
  if (!std::isfinite(record.loss_scale) || record.loss_scale <= 0) {
    reader.fail("its loss scale is not a positive number");
  }
  if (count > 0) {
    record.residual = std::make_shared<Residual>(count, bits);
    std::memcpy(record.residual->bytes().data(), values.data(), values.size());
    if (!record.residual->is_finite()) reader.fail("its residual is not finite");
  }
  return {record, owner};
}

}  // namespace

struct StreamCall::Stream {
  Record record;
  // The last residual but one, to be written over unless a mark still holds it.
  std::shared_ptr<Residual> spare;
  std::uint64_t running = 0;
  std::size_t running_count = 0;  // The length that running calls with feedback have.
};

struct Streams::State {
  State(std::uint64_t seed, Owner owner) : seed(seed), owner(owner) {}

  Records records() const {
    Records copy;
    for (const auto& [key, stream] : streams) {
      if (stream.record.calls > 0) copy.emplace(key, stream.record);
    }
    return copy;
  }

  void replace(std::uint64_t new_seed, const Records& records) {
    const std::lock_guard lock(mutex);
    if (std::ranges::any_of(streams, [](const auto& entry) { return entry.second.running > 0; })) {
      throw std::invalid_argument("wait for running operations before replacing their state");
    }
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
  Records records;
};

Streams::Streams(std::uint64_t seed, int rank, int size)
    : state_(std::make_shared<State>(seed, Owner{rank, size})) {}

bool Streams::belongs_to(int rank, int size) const { return state_->owner == Owner{rank, size}; }

Streams::Mark Streams::mark() const {
  const std::lock_guard lock(state_->mutex);
  Mark mark;
  mark.saved_ =
      std::make_shared<Mark::Saved>(Mark::Saved{state_->seed, state_->owner, state_->records()});
  return mark;
}

void Streams::rewind(const Mark& mark) { state_->replace(mark.saved_->seed, mark.saved_->records); }

StateDict Streams::Mark::state_dict() const {
  StateDict state{.seed = saved_->seed};
  for (const auto& [key, record] : saved_->records) {
    state.streams.emplace(key, write_record(record, saved_->owner));
  }
  return state;
}

void Streams::load_state_dict(const StateDict& state, bool residuals) {
  Records records;
  for (const auto& [key, bytes] : state.streams) {
    auto [record, owner] = read_record(bytes);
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

StreamCall::StreamCall(const Streams& streams, const std::string& key, Options options)
    : state_(streams.state_), options_(options) {
  const std::lock_guard lock(state_->mutex);
  stream_ = &state_->streams[key];
  if (options.feedback) {
    const auto& residual = stream_->record.residual;
    const std::size_t expected = residual ? residual->count() : stream_->running_count;
    if (expected != 0 && expected != options.count) {
      throw std::invalid_argument(cat("the residual", key.empty() ? "" : cat(" of '", key, "'"),
                                      " has ", expected, " values, and this tensor has ",
                                      options.count, ": each tensor needs a stream of its own"));
    }
    stream_->running_count = options.count;
  }
  const std::uint64_t turn = stream_->record.calls + stream_->running++;
  seed_ = random_word(random_word(random_word(state_->seed, hash(key)), turn), state_->owner.rank);
}

StreamCall::~StreamCall() {
  if (stream_ == nullptr) return;
  const std::lock_guard lock(state_->mutex);
  if (--stream_->running == 0) stream_->running_count = 0;
}

std::uint64_t StreamCall::seed(int hop) const { return random_word(seed_, hop); }

bool StreamCall::follows(const StreamCall& earlier) const {
  return options_.feedback && stream_ == earlier.stream_;
}

void StreamCall::open() {
  if (!options_.feedback || options_.count == 0) return;
  const std::lock_guard lock(state_->mutex);
  next_ = std::move(stream_->spare);
  const int bits = options_.feedback->bits;
  if (next_.use_count() != 1 || next_->count() != options_.count || next_->bits() != bits) {
    next_ = std::make_shared<Residual>(options_.count, bits);
  }
  const Record& record = stream_->record;
  feedback_ = {.after = next_->operand(),
               .gain = options_.loss_scale / record.loss_scale,
               .beta = options_.feedback->beta};
  if (record.residual) feedback_.before = record.residual->operand();
}

void StreamCall::commit(bool finite) {
  const std::lock_guard lock(state_->mutex);
  Record& record = stream_->record;
  ++record.calls;
  if (next_) {
    if (finite) {
      std::swap(record.residual, next_);
      record.loss_scale = options_.loss_scale;
      const std::uint64_t reset = options_.feedback->reset;
      if (++record.age >= reset && reset != 0) record = {.calls = record.calls};
    }
    stream_->spare = std::move(next_);
  }
  if (--stream_->running == 0) stream_->running_count = 0;
  stream_ = nullptr;
}

}  // namespace thinwire
