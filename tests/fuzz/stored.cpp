// Saved state, checkpoints, and what a swarm's directory and donors hand out.

#include "core/sha256.h"
#include "scenes.h"
#include "swarm/roster.h"
#include "targets.h"

namespace thinwire::fuzz {
namespace {

using namespace std::chrono_literals;
using test::Floats;
using test::Job;

// Between them they leave every kind of record.
constexpr const char* kStateful[] = {"all_reduce", "all_reduce_low_rank",    "gossip_average",
                                     "window_put", "window_accumulate",      "window_get",
                                     "store_push", "store_pull_differences", "store_push_rows"};

struct Played : Job {
  explicit Played(const char* scene) : Job(test::scene_named(scene), /*seed=*/3) { play(); }
};

// Replaces one record of a sound state. If that loads, the next operation has to end as well.
bool run_state(Input input) {
  static std::optional<Played> spared[std::size(kStateful)];  // Most inputs need no new job.
  const std::size_t scene = input.choose(std::size(kStateful));
  if (!spared[scene]) spared[scene].emplace(kStateful[scene]);
  Job& job = *spared[scene];
  StateDict state = job.actors[0].state();
  std::next(state.streams.begin(), input.choose(state.streams.size()))
      ->second.assign(input.rest().begin(), input.rest().end());
  const auto before = job.actors[0].state().streams;
  if (!accepted<std::invalid_argument>([&] { job.actors[0].load(state); })) {
    insist(job.actors[0].state().streams == before, "a refused state changes nothing");
    return false;
  }
  job.play();
  spared[scene].reset();
  return true;
}

std::vector<std::string> state_seeds() {
  std::vector<std::string> seeds;
  for (std::size_t scene = 0; scene < std::size(kStateful); ++scene) {
    std::size_t position = 0;
    for (const auto& [key, record] : Played(kStateful[scene]).actors[0].state().streams)
      seeds.push_back(seed({scene, position++}, record));
  }
  return seeds;
}

struct LoneStore : test::Simulation {
  LoneStore() : Simulation(1) {}

  ParameterStore store{ranks[0]};
  test::ScratchFile file;
};

bool run_checkpoint(Input input) {
  LoneStore lone;
  const Sha256::Sum seal = Sha256::of(input.rest());
  std::ofstream(lone.file.path, std::ios::binary) << text_of(input.rest()) << text_of(seal);
  if (!accepted<std::invalid_argument>([&] { lone.store.load(lone.file.path); })) {
    insist(lone.store.keys().empty(), "a refused checkpoint changes nothing");
    return false;
  }
  if (lone.store.keys() == std::vector<std::string>{"0"}) {
    const KeyInfo info = lone.store.info(0);
    std::vector<std::byte> values(count_of(info.shape) * item_size(info.dtype));
    const TensorView view(values.data(), info.dtype, info.shape);
    lone.store.pull(0, view);
    accepted<std::invalid_argument, Error>(
        [&] { lone.store.wait(lone.store.push(0, {view}).future); });
  }
  lone.store.save(lone.file.path);
  return true;
}

std::vector<std::string> checkpoint_seeds() {
  std::vector<std::string> seeds;
  for (const char* optimizer : {"add", "sgd", "adam", "adagrad"}) {
    LoneStore lone;
    Floats values = test::normal(6, 1);
    const TensorView x(values.data(), DType::kFloat32, {3, 2});
    lone.store.init(0, x);
    if (seeds.empty()) lone.store.init("half", {values.data(), DType::kBFloat16, {5}});
    lone.store.set_optimizer({optimizer});
    lone.store.wait(lone.store.push(0, {x}).future);
    lone.store.save(lone.file.path);
    seeds.push_back(test::read_file(lone.file.path));
    seeds.back().resize(seeds.back().size() - sizeof(Sha256::Sum));
  }
  return seeds;
}

template <class Message>
Message reread(Bytes bytes) {
  auto message = p2p::unpack<Message>(text_of(bytes));
  const std::string packed = p2p::pack(message);
  insist(p2p::pack(p2p::unpack<Message>(packed)) == packed, "a message reads back as written");
  return message;
}

void shelve(const std::vector<p2p::Record>& records) {
  p2p::Shelf shelf;
  Duration now{};
  for (const p2p::Record& record : records) shelf.put(record, now += 1s);
  for (const p2p::Record& record : shelf.live(now))
    accepted([&] { reread<p2p::Card>(bytes_of(record.value)); });
  shelf.expire(now + Swarm::kLongestLifetime);
  insist(shelf.bytes() == 0, "every record expires");
}

bool run_records(Input input) {
  const std::size_t kind = input.choose(3);
  return accepted([&] {
    if (kind == 0) return shelve(reread<p2p::Visit>(input.rest()).records);
    if (kind == 1) return shelve(reread<p2p::Visit::Answer>(input.rest()).records);
    const Snapshot snapshot(BufferPool().copy(input.rest()), {}, {});
  });
}

std::vector<std::string> record_seeds() {
  const p2p::Contact contact{p2p::id_of_peer(1), "host:1", p2p::id_of_peer(2)};
  const p2p::Card card{contact, PeerKind::kClient, "label", {1e6, true}, {}, {{"key", {}}}};
  const std::vector<p2p::Record> records{{"a", p2p::pack(card), contact.id, 1, 6s},
                                         {"a", "later", contact.id, 2, 7s}};
  const Floats values = test::normal(20, 1);
  return {seed({0}, bytes_of(p2p::pack(p2p::Visit{contact, {}, 5, records, true}))),
          seed({1}, bytes_of(p2p::pack(p2p::Visit::Answer{{contact}, records}))),
          seed({2}, Snapshot("about", {{values, "int8"}, {values}}).bytes().bytes())};
}

}  // namespace

const Target kState{"state", run_state, state_seeds};
const Target kCheckpoint{"checkpoint", run_checkpoint, checkpoint_seeds};
const Target kRecords{"records", run_records, record_seeds};

}  // namespace thinwire::fuzz
