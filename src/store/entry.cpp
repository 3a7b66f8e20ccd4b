#include <algorithm>
#include <climits>

#include "core/random.h"
#include "core/require.h"
#include "store/store_state.h"

namespace thinwire::kv {
namespace {

constexpr std::size_t kMostPushesInFlight = 8;

// Whether a push has ended without counting. After a timeout the servers still have it.
bool was_refused(const Future& push) {
  try {
    if (push.done()) push.wait();
    return false;
  } catch (const TimeoutError&) {
    return false;
  } catch (const std::exception&) {
    return true;
  }
}

}  // namespace

Entry::Entry(const std::string& key, Cuts whole, const StoreOptions& options,
             std::uint64_t group_seed, int rank)
    : key(key),
      cuts(std::move(whole)),
      shares(shares_of(key, cuts, options)),
      seed(random_word(group_seed, hash(key))),
      streams(group_seed, rank, *options.workers),
      residual(cuts.row_length) {}

void Entry::settle() {
  if (!last_push || !last_push->future.done()) return;
  if (undo && (*last_push->skipped || was_refused(last_push->future))) undo();
  undo = nullptr;
}

std::optional<Push> Entry::repeated_push(std::optional<std::int64_t> step) const {
  if (!step || !last_step || *step > last_step->first) return std::nullopt;
  if (*step == last_step->first && was_refused(last_step->second.future)) return std::nullopt;
  return last_step->second;
}

std::optional<Future> Entry::blocking_push(bool has_feedback) {
  std::erase_if(pushes_in_flight, [](const Future& future) { return future.done(); });
  // A residual must not build on a push that may yet be skipped, and only the last can be undone.
  const std::size_t limit = has_feedback || undo ? 1 : kMostPushesInFlight;
  if (pushes_in_flight.size() < limit) return std::nullopt;
  return pushes_in_flight.front();
}

bool Entry::idle() {
  std::erase_if(running, [](const auto& call) { return call.first.done(); });
  return running.empty();
}

std::uint64_t Entry::settled_row_calls() {
  std::erase_if(unsettled_row_calls, [this](const Future& future) {
    if (!future.done()) return false;
    row_calls -= has_failed(future) ? 1 : 0;
    return true;
  });
  return row_calls;
}

void Entry::count_row_call(const Future& future) {
  ++row_calls;
  unsettled_row_calls.push_back(future);
}

int Entry::priority_for(int wanted) {
  return std::min(wanted, idle() ? INT_MAX - 1 : running.back().second);
}

void Entry::check_like(const TensorView& x, const Shape& shape) const {
  const bool converts =
      x.dtype() == cuts.dtype || (is_floating(x.dtype()) && is_floating(cuts.dtype));
  if (converts && x.shape() == shape) return;
  throw std::invalid_argument(cat("key ", printable(key), " takes ", describe(cuts.dtype, shape),
                                  " here, not ", describe(x.dtype(), x.shape())));
}

Shape Entry::shape_of_rows(std::size_t count) const {
  require(!cuts.shape.empty(), cat("key ", printable(key), " is a scalar, which has no rows"));
  Shape shape = cuts.shape;
  shape[0] = static_cast<std::int64_t>(count);
  return shape;
}

void Entry::check_rows(std::span<const std::int64_t> rows) const {
  for (const std::int64_t row : rows) {
    if (static_cast<std::size_t>(row) < cuts.rows) continue;
    throw std::invalid_argument(
        cat("key ", printable(key), " has ", cuts.rows, " rows, and no row ", row));
  }
}

bool has_failed(const Future& future) {
  try {
    if (future.done()) future.wait();
    return false;
  } catch (const std::exception&) {
    return true;
  }
}

Codec choose(const Policy& policy, const StoreKey& key, TensorInfo info, Role role) {
  info.key = key.text.starts_with('\'') ? key.text.substr(1, key.text.size() - 2) : key.text;
  info.role = role;
  return policy.use(info).for_dtype(info.dtype);
}

void check_codec(const Codec& codec, const Cuts& cuts) {
  for (const std::size_t piece : {std::size_t{0}, cuts.pieces - 1})
    codec.for_whole(cuts.dtype, cuts.shape_of(cuts.rows_of({piece, 1}).count));
}

Call::Call(std::shared_ptr<Group::State> group, std::shared_ptr<Client> client,
           Client::Number number, Errand errand)
    : group_(std::move(group)),
      client_(std::move(client)),
      number_(number),
      future_(errand.promise.future()) {
  const auto held = group_->lock_open();
  group_->loop->post(
      [client = client_, number, errand = std::make_shared<Errand>(std::move(errand))] {
        client->open(number, std::move(*errand));
      });
}

Call::~Call() {
  const auto error = std::uncaught_exceptions() > exceptions_
                         ? std::make_exception_ptr(Error("the call was cut short"))
                         : nullptr;
  post([error](Client& client, Client::Number number) { client.seal(number, error); });
}

void Call::send(Request request) const {
  post([request = std::move(request)](Client& client, Client::Number number) mutable {
    client.send(number, std::move(request));
  });
}

// Once the group has let go of its loop, the call has failed.
void Call::post(std::function<void(Client&, Client::Number)> task) const {
  const std::lock_guard held(group_->mutex);
  if (!group_->loop) return;
  group_->loop->post(
      [client = client_, number = number_, task = std::move(task)] { task(*client, number); });
}

}  // namespace thinwire::kv
