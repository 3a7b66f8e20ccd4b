#include "swarm/donor.h"

#include <algorithm>
#include <utility>

namespace thinwire::p2p {
namespace {

constexpr std::size_t kMostKept = 3;
constexpr int kPatienceToDrop = 10;

Manifest::Answer manifest_of(const Snapshot& snapshot) {
  return {snapshot.digest(), snapshot.bytes().size(), snapshot.version()};
}

}  // namespace

Donor::Donor(Self& self, Calls& calls) : self_(self) {
  calls.serve<Manifest>([this](const Manifest& asked, const Buffer&, const auto& respond) {
    describe(asked, respond);
  });
  calls.serve<Chunk>([this](const Chunk& asked, const Buffer&, const auto& respond) {
    const auto found = kept_.find(asked.digest);
    if (found == kept_.end() || asked.offset >= found->second.snapshot.bytes().size())
      throw Error("it no longer has that snapshot");
    found->second.used = self_.now();
    const Buffer rest = found->second.snapshot.bytes().after(asked.offset);
    respond({}, rest.first(std::min(rest.size(), Chunk::kSize)));
  });
  self.every(self.patience, [this] {
    std::erase_if(kept_, [this](const auto& entry) {
      return self_.now() - entry.second.used > kPatienceToDrop * self_.patience;
    });
  });
}

void Donor::offer(const std::string& key, SnapshotSource source) {
  if (!source) return static_cast<void>(sources_.erase(key));
  sources_[key] = std::move(source);
}

void Donor::describe(const Manifest& asked, const ResponderTo<Manifest>& respond) {
  if (asked.begun && kept_.contains(*asked.begun))
    return respond(manifest_of(kept_.at(*asked.begun).snapshot));
  const auto source = sources_.find(asked.key);
  if (source == sources_.end()) throw Error("it offers no state");
  // Those who ask while one is being made share it.
  waiting_[asked.key].push_back(respond);
  if (waiting_[asked.key].size() > 1) return;
  try {
    source->second([this, key = asked.key](const auto& snapshot, const std::string& why_not) {
      deliver(key, snapshot, why_not);
    });
  } catch (const std::exception& error) {
    deliver(asked.key, std::nullopt, error.what());
  }
}

void Donor::deliver(const std::string& key, const std::optional<Snapshot>& snapshot,
                    const std::string& why_not) {
  if (snapshot) kept_.insert_or_assign(snapshot->digest(), Kept{*snapshot, self_.now()});
  if (kept_.size() > kMostKept)
    kept_.erase(std::ranges::min_element(kept_, {}, [](auto& entry) { return entry.second.used; }));
  for (const auto& respond : std::exchange(waiting_[key], {}))
    snapshot ? respond(manifest_of(*snapshot)) : respond.refuse(why_not);
}

}  // namespace thinwire::p2p
