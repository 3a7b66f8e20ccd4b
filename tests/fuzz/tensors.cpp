// Fuzz targets for encoded tensors, hivemind's messages, codec strings and sparse updates.

#include "codec/sparse/update.h"
#include "codec/tile_math.h"
#include "core/random.h"
#include "support.h"
#include "targets.h"

namespace thinwire::fuzz {
namespace {

// A small payload can describe a large tensor, so the caller must limit the decoded size.
constexpr std::size_t kMaxValues = 1 << 16;

struct Sample {
  Sample(DType dtype, const Shape& shape)
      : values(test::normal(2 * count_of(shape) + 1, 1)), view(values.data(), dtype, shape) {}
  Sample(const Sample&) = delete;

  test::Floats values;
  TensorView view;
};

// Decodes into two buffers with different contents, to check that every value is written.
void decode_twice(Bytes data, DType dtype, const Shape& shape,
                  void (*decode)(Bytes, const TensorView&)) {
  if (count_of(shape) > kMaxValues) return;
  std::vector<std::byte> first(count_of(shape) * item_size(dtype));
  std::vector<std::byte> second(first.size(), std::byte{0x55});
  for (auto* out : {&first, &second}) decode(data, {out->data(), dtype, shape});
  check_invariant(first == second, "decoding writes every value");
}

template <class Joiner>
void join_in_chunks(Bytes data, std::size_t chunk_bytes) {
  Joiner joiner;
  for (Input chunks(data); !chunks.rest().empty();) joiner.add(chunks.take(chunk_bytes));
  joiner.finish();
}

// Corrects the length and both checksums, so that a mutated input gets past those checks.
std::vector<std::byte> with_valid_checksums(Bytes input) {
  constexpr std::size_t kFixedFields = 32;
  std::vector<std::byte> data(input.begin(), input.end());
  if (data.size() < kFixedFields) return data;
  const std::size_t variable_fields =
      8 * load<std::uint8_t>(&data[5]) + load<std::uint16_t>(&data[6]);
  const std::size_t header = round_up(kFixedFields + variable_fields + 4, 8);
  if (data.size() < header) return data;
  store<std::uint64_t>(&data[16], data.size() - header);
  store<std::uint64_t>(&data[24], tile_math::checksum(Bytes(data).subspan(header), 0));
  store<std::uint32_t>(&data[header - 4], hash(text_of(Bytes(data).first(header - 4))));
  return data;
}

void choose_kernels(Input& input) {
  static const std::vector<std::string> sets = instruction_sets();
  set_instruction_set(sets[input.choose(sets.size())]);
}

bool run_tensor(Input input) {
  choose_kernels(input);
  const bool unmodified = input.choose(8) == 1;
  const auto data = unmodified ? std::vector(input.rest().begin(), input.rest().end())
                               : with_valid_checksums(input.rest());
  accepted([&] { join_in_chunks<ChunkJoiner>(data, 96); });
  return accepted([&] {
    const EncodedInfo info = inspect(data);
    decode_twice(data, info.dtype, info.shape, decode);
    ChunkJoiner joiner;
    std::optional<std::vector<std::byte>> joined;
    for (const Bytes chunk : split_chunks(data, 64)) joined = joiner.add(chunk);
    check_invariant(joined == data, "chunks join into what was split");
  });
}

std::vector<std::string> tensor_seeds() {
  std::vector<std::string> seeds;
  for (const std::string& codec : sample_codecs()) {
    for (const Sample& x : {Sample(DType::kFloat32, {20, 15}), Sample(DType::kBFloat16, {9, 7}),
                            Sample(DType::kFloat16, {33}), Sample(DType::kFloat64, {3, 0})})
      seeds.push_back(seed({0, 0}, Encoder(codec).encode(x.view)));
  }
  seeds.push_back(seed({0, 0}, encode(Sample(DType::kInt16, {5}).view, "none")));
  return seeds;
}

bool run_hivemind(Input input) {
  choose_kernels(input);
  const Bytes data = input.rest();
  accepted([&] { join_in_chunks<hivemind::ChunkJoiner>(data, 96); });
  return accepted([&] {
    const hivemind::Info info = hivemind::inspect(data);
    decode_twice(data, info.dtype, info.shape, hivemind::loads);
    hivemind::ChunkJoiner joiner;
    for (const auto& chunk : hivemind::split_chunks(data, 64)) joiner.add(chunk);
    joiner.finish();
  });
}

std::vector<std::string> hivemind_seeds() {
  std::vector<std::string> seeds;
  for (const char* codec : {"none", "fp16", "meanstd16", "uniform8", "quantile8", "blockwise8"}) {
    for (const Shape& shape : {Shape{6, 5}, Shape{70}})
      seeds.push_back(seed({0}, hivemind::dumps(Sample(DType::kFloat32, shape).view, codec)));
  }
  for (const DType dtype : {DType::kBFloat16, DType::kInt64})
    seeds.push_back(seed({0}, hivemind::dumps(Sample(dtype, {4}).view, "none")));
  return seeds;
}

bool run_codec(Input input) {
  Codec codec;
  if (!accepted<std::invalid_argument>([&] { codec = Codec(text_of(input.rest())); })) return false;
  check_invariant(Codec(codec.name()).name() == codec.name(), "a codec's name stands for it");
  const Sample x(DType::kFloat32, {20, 15});
  Encoder encoder(codec);
  for (int call = 0; call < 2; ++call) {
    std::vector<std::byte> data;
    // The codec's number of columns may not fit the tensor.
    if (accepted<std::invalid_argument>([&] { data = encoder.encode(x.view); }))
      decode_twice(data, DType::kFloat32, x.view.shape(), decode);
  }
  return true;
}

struct SparseCase {
  std::size_t rows;
  std::size_t columns;
  float fraction;
};
constexpr SparseCase kSparseCases[] = {{128, 96, 1.F / 32}, {1, 700, 0.5F}, {67, 3, 0.001F}};

bool run_sparse(Input input) {
  const auto [rows, columns, fraction] = kSparseCases[input.choose(std::size(kSparseCases))];
  const sparse::UpdateFormat format(rows, columns, fraction);
  const test::Floats before = test::normal(rows * columns, 1);
  test::Floats shared = before;
  const bool is_valid =
      accepted<std::invalid_argument>([&] { format.apply(input.rest(), 1, shared.data()); });
  check_invariant(is_valid || test::same_bits(shared, before), "a damaged update changes nothing");
  return is_valid;
}

std::vector<std::string> sparse_seeds() {
  std::vector<std::string> seeds;
  for (const auto& [rows, columns, fraction] : kSparseCases) {
    const sparse::UpdateFormat format(rows, columns, fraction);
    const test::Floats values = test::normal(rows * columns, 2);
    const test::Floats zeros(values.size());
    test::Floats error(values.size());
    std::vector<std::byte> payload(format.size());
    format.encode(values.data(), zeros.data(), zeros.data(), 1, error.data(), payload);
    seeds.push_back(seed({seeds.size()}, payload));
  }
  return seeds;
}

}  // namespace

std::vector<std::string> sample_codecs() {
  std::vector<std::string> codecs = codec_names();
  codecs.insert(codecs.end(),
                {"int8:block=16,grid=full,rounding=stochastic",
                 "int4:mode=asymmetric+ef:beta=0.8,reset=2,bits=8", "eden2+ef:bits=16",
                 "meanstd16:block=64", "sign:block=32,scale=mean", "threshold2:threshold=1",
                 "topk:fraction=0.1,block=256,bits=16", "topk:fraction=0.25,bits=4",
                 "lowrank:rank=2", "lowrank:rank=2,factors=int4,warmup=1", "auto:error=0.01"});
  return codecs;
}

const Target kTensor{"tensor", run_tensor, tensor_seeds};
const Target kHivemind{"hivemind", run_hivemind, hivemind_seeds};
const Target kCodec{"codec", run_codec, sample_codecs};
const Target kSparse{"sparse", run_sparse, sparse_seeds};

}  // namespace thinwire::fuzz
