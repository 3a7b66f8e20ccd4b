#include "swarm/downloading.h"

#include <algorithm>
#include <utility>

namespace thinwire::p2p {
namespace {

constexpr int kMostPasses = 3;
constexpr Duration kLongestRoundTrip = std::chrono::seconds(10);
constexpr std::size_t kSmallestWindow = 2 * Chunk::kSize;
constexpr std::size_t kWindow = 128 * Chunk::kSize;
// A client has only the one connection, on which its heartbeats must get through too.
constexpr std::size_t kWindowOfClient = 8 * Chunk::kSize;

}  // namespace

Downloading::Downloading(Self& self, Calls& calls, Roster& roster, DownloadOptions options,
                         std::function<void(Download)> done)
    : self_(self),
      calls_(calls),
      roster_(roster),
      options_(std::move(options)),
      done_(std::move(done)),
      begun_(self.now()) {}

void Downloading::start() {
  list_donors();
  watch_progress();
}

void Downloading::list_donors() {
  roster_.read([this, keep = shared_from_this()](std::vector<Card> cards) {
    if (!done_) return;
    std::erase_if(cards, [this](const Card& card) {
      const Standing* const standing = card.standing(options_.key);
      return card.contact.id == self_.id() || standing == nullptr || !standing->offers_state ||
             standing->progress.version <= options_.newer_than;
    });
    result_.exhausted = !cards.empty() && passes_++ == kMostPasses;
    if (cards.empty() || result_.exhausted) return finish();
    std::ranges::shuffle(cards, self_.random);
    std::ranges::stable_sort(cards, {}, [this](const Card& card) {
      return std::pair(card.standing(options_.key)->progress.version, card.contact.direct());
    });
    for (const Card& card : cards) donors_.push_back(card.contact);
    next_donor();
  });
}

template <class Request, class Handler>
void Downloading::ask(const Request& request, Lane lane, Handler handler) {
  const auto take = [this, keep = shared_from_this(), turn = turn_, handler](const auto& reply) {
    if (!done_ || turn != turn_) return;
    if (reply.failure) return fail(*reply.failure);
    last_progress_ = self_.now();
    try {
      handler(reply);
    } catch (const std::exception& error) {
      manifest_.reset();
      fail(error.what());
    }
  };
  calls_.call(*donor_, request, take, {}, lane);
}

void Downloading::next_donor() {
  if (donors_.empty()) {
    return self_.after(self_.beat, [keep = shared_from_this()] { keep->list_donors(); });
  }
  donor_ = donors_.back();
  donors_.pop_back();
  last_progress_ = self_.now();
  Manifest request{options_.key};
  if (manifest_) request.begun = manifest_->digest;
  ask(request, Lane::kControl, [this](const auto& reply) { on_manifest(reply.answer); });
}

void Downloading::on_manifest(const Manifest::Answer& manifest) {
  if (manifest.version <= options_.newer_than) return fail("its state is no newer");
  if (manifest.size > options_.max_bytes)
    return fail(
        cat("its state has ", manifest.size, " bytes, and the limit is ", options_.max_bytes));
  if (!manifest_ || manifest_->digest != manifest.digest || manifest_->size != manifest.size) {
    bytes_ = {};
    bytes_ = Buffer::of_size(manifest.size);
    digest_ = Sha256();
    whole_ = 0;
  }
  manifest_ = manifest;
  requested_ = whole_;
  early_.clear();
  arrivals_.clear();
  fastest_chunk_ = kLongestRoundTrip;
  request_chunks();
}

void Downloading::request_chunks() {
  if (whole_ == bytes_.size()) return complete();
  const std::uint64_t end = whole_ + window();
  for (; requested_ < std::min(end, bytes_.size()); requested_ += Chunk::kSize) {
    ask(Chunk{manifest_->digest, requested_}, Lane::kBulk,
        [this, offset = requested_, asked = self_.now()](const auto& reply) {
          arrivals_.push_back(self_.now());
          fastest_chunk_ = std::min(fastest_chunk_, self_.now() - asked);
          on_chunk(offset, reply.body);
        });
  }
}

// What arrived in about two round trips fills the link. Any more would only wait in the donor's
// queue, ahead of the parts of a round.
std::uint64_t Downloading::window() {
  const Duration since = self_.now() - 2 * fastest_chunk_ - self_.tick;
  while (!arrivals_.empty() && arrivals_.front() < since) arrivals_.pop_front();
  return std::clamp(arrivals_.size() * Chunk::kSize, kSmallestWindow,
                    donor_->direct() ? kWindow : kWindowOfClient);
}

void Downloading::on_chunk(std::uint64_t offset, const Buffer& chunk) {
  const auto size_at = [this](std::uint64_t at) {
    return std::min(Chunk::kSize, bytes_.size() - at);
  };
  if (chunk.size() != size_at(offset)) throw DecodeError("a chunk has the wrong size");
  std::ranges::copy(chunk.bytes(), bytes_.data() + offset);
  result_.bytes_received += chunk.size();
  for (early_.insert(offset); early_.erase(whole_) > 0; whole_ += size_at(whole_))
    digest_.add(bytes_.bytes().subspan(whole_, size_at(whole_)));
  request_chunks();
}

void Downloading::complete() {
  if (digest_.finish() != manifest_->digest)
    throw DecodeError("its state does not match its checksum");
  result_.snapshot.emplace(std::move(bytes_), manifest_->digest, manifest_->version);
  result_.donor = to_hex(donor_->id);
  finish();
}

void Downloading::fail(const std::string& why) {
  result_.failures.push_back(cat(std::exchange(donor_, std::nullopt)->name(), ": ", why));
  ++turn_;
  next_donor();
}

void Downloading::watch_progress() {
  if (done_ && donor_ && self_.now() - last_progress_ >= options_.timeout)
    fail(cat("nothing came for ", describe(options_.timeout)));
  if (!done_) return;
  self_.after(self_.tick, [keep = shared_from_this()] { keep->watch_progress(); });
}

void Downloading::finish() {
  result_.time = self_.now() - begun_;
  std::exchange(done_, {})(std::move(result_));
}

}  // namespace thinwire::p2p
