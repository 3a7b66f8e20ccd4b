#include "collective/factored.h"

#include "codec/tile_math.h"
#include "thinwire/core/threads.h"

namespace thinwire {
namespace {

using low_rank::Factors;
using low_rank::Pass;
using low_rank::Passes;
using low_rank::PowerStep;

// The work per thread in one iteration, in multiply-adds: some tens of milliseconds.
constexpr std::size_t kCostPerIteration = std::size_t{1} << 31;

// The passes keep `owner` alive.
void append(Passes& all, Passes more, const std::shared_ptr<const void>& owner) {
  for (Pass& pass : more) {
    pass.owner = owner;
    all.push_back(std::move(pass));
  }
}

// Adds a tensor that is sent in place of another. Its codec state lasts only for this operation.
OpTensor& add_proxy(Operation& operation, TensorView x, std::optional<TensorView> out,
                    PayloadKind kind, const Codec& codec = {}) {
  const auto stream = StreamCall::Options::of(codec, x.count(), 1, -1);
  ResolvedPart part({.x = std::move(x), .codec = codec, .out = std::move(out)}, 0);
  OpTensor& tensor = operation.tensors.emplace_back(std::move(part), Streams(), stream);
  tensor.kind = kind;
  return tensor;
}

TensorView view_of(std::vector<std::byte>& bytes) {
  return {bytes.data(), DType::kUInt8, {std::ssize(bytes)}};
}

}  // namespace

Stage compute_stage(Passes passes, const char* activity) {
  struct TaskRange {
    std::size_t pass;
    std::size_t first;
    std::size_t end;
  };
  std::vector<TaskRange> task_ranges;
  for (std::size_t number = 0; number < passes.size(); ++number) {
    const Pass& pass = passes[number];
    const std::size_t step =
        std::max<std::size_t>(kCostPerIteration / (pass.cost + 1), 1) * num_threads();
    for (std::size_t first = 0; first < pass.tasks; first += step) {
      task_ranges.push_back({number, first, std::min(first + step, pass.tasks)});
    }
  }
  ChunkLoop loop{.iterations = task_ranges.size(), .activity = activity};
  loop.run = [passes = std::move(passes), task_ranges = std::move(task_ranges),
              next = std::size_t{0}](auto /*messages*/, auto& /*pool*/) mutable {
    const TaskRange& range = task_ranges[next++];
    passes[range.pass].run(range.first, range.end);
    return Buffer();
  };
  return {.loops = {std::move(loop)}, .fence = true};
}

OpTensor& FactorTransfer::add(Operation& operation, OpTensor& original,
                              const std::vector<Piece>& outgoing,
                              const std::vector<Range>& incoming) {
  struct FactorBuffers {
    std::deque<PowerStep> steps;
    std::vector<std::byte> sent;
    std::vector<std::byte> received;
    // The factors of the piece that is being decoded.
    std::shared_ptr<const Factors> factors;
  };
  const Codec& codec = original.codec;
  // Appends the byte range of one more payload, and returns the total size.
  const auto append_payload = [&](std::vector<Range>& ranges, Range values) {
    const std::size_t end = ranges.empty() ? 0 : ranges.back().first + ranges.back().count;
    ranges.push_back({end, Factors::payload_size(codec, values.count)});
    return end + ranges.back().count;
  };
  const auto buffers = std::make_shared<FactorBuffers>();
  OpTensor::Payloads ranges;
  for (const Piece& piece : outgoing)
    buffers->sent.resize(append_payload(ranges.sent, piece.values));
  for (const Range& values : incoming)
    buffers->received.resize(append_payload(ranges.received, values));

  for (std::size_t i = 0; i < outgoing.size(); ++i) {
    const auto& [owner, values] = outgoing[i];
    PowerStep& step =
        buffers->steps.emplace_back(original.x, values.first, values.count, codec, owner->call);
    append(encode_passes_, step.encode(&buffers->sent[ranges.sent[i].first]), buffers);
  }
  for (std::size_t i = 0; i < incoming.size(); ++i) {
    const auto [first, count] = incoming[i];
    const auto read = [&factors = buffers->factors, codec, count = count,
                       payload = &buffers->received[ranges.received[i].first]] {
      factors = std::make_shared<Factors>(Factors::read(codec, count, payload));
    };
    const low_rank::Destination to{
        original.out, low_rank::Rounding::of_receiver(original.out.dtype()), 0, count, first};
    append(decode_passes_, {Pass::single(read), reconstruction_pass(&buffers->factors, codec, to)},
           buffers);
  }
  OpTensor& proxy =
      add_proxy(operation, view_of(outgoing.empty() ? buffers->received : buffers->sent),
                view_of(buffers->received), PayloadKind::kValues);
  proxy.payloads = std::move(ranges);
  return proxy;
}

Plan FactorTransfer::wrap(Plan operation) const {
  std::vector<Stage>& stages = operation->stages;
  if (!encode_passes_.empty()) stages.insert(stages.begin(), encode_stage());
  if (!decode_passes_.empty()) stages.push_back(decode_stage());
  return operation;
}

// The state of one matrix during a reduction.
struct FactorReduction::Matrix {
  Matrix(OpTensor& tensor, int ranks, bool mean)
      : tensor(tensor),
        step(tensor.x, 0, tensor.x.count(), tensor.codec, tensor.call),
        ranks(ranks),
        mean(mean) {}

  bool quantized() const { return tensor.codec.low_rank()->quantized(); }

  // Builds the result and the new residual. Call this once `step` has the sum of all ranks' Q.
  void finish() {
    for (std::size_t k = 0; mean && k < step.qt().rows(); ++k)
      tile_math::finish_sum(step.qt().row(k), ranks);
    result = std::make_shared<Factors>(step.pt(), step.qt());
    // Each rank subtracts its own contribution from its residual. Subtracting the common result
    // would leave residuals with the same sum, but they would drift apart without bound, and only
    // an exact sum cancels that drift.
    for (std::size_t k = 0; quantized() && k < own_qt.rows(); ++k) {
      const auto* error = reinterpret_cast<const float*>(q_proxy->call.feedback().after->bytes);
      tile_math::subtract(own_qt.row(k), own_qt.row(k).data(), error + k * own_qt.columns(),
                          /*stream=*/false);
    }
    step.store_state({std::make_shared<Factors>(step.pt(), own_qt)});
  }

  OpTensor& tensor;
  PowerStep step;
  int ranks;
  bool mean;
  const OpTensor* q_proxy = nullptr;  // The proxy for Q. Its residual is Q's quantisation error.
  low_rank::Matrix own_qt{0, 0};      // This rank's Q, transposed, before the all-reduce.
  std::shared_ptr<const Factors> result;
};

FactorReduction::FactorReduction(Planner& planner, const PlanContext& context, ReduceOp op)
    : planner_(planner) {
  Operation& operation = planner.operation();
  for (OpTensor& tensor : operation.tensors) {
    if (tensor.kind != PayloadKind::kMatrix) continue;
    matrices_.push_back(std::make_shared<Matrix>(tensor, context.size, op == ReduceOp::kMean));
  }
  if (matrices_.empty()) return;
  operation.description.insert(operation.description.find('\n'),
                               cat(" from seed ", context.streams.seed()));

  Passes passes;
  for (const auto& matrix : matrices_) {
    const std::string& format = matrix->tensor.codec.low_rank()->factors;
    add_proxy(operation, matrix->step.pt().view(), {}, PayloadKind::kLeftFactor,
              matrix->quantized() ? format : "none");
    matrix->q_proxy = &add_proxy(operation, matrix->step.qt().view(), {}, PayloadKind::kRightFactor,
                                 matrix->quantized() ? format + "+ef" : "none");
    append(passes, matrix->step.compute_p(), matrix);
  }
  operation.stages.push_back(compute_stage(std::move(passes)));
}

void FactorReduction::finish(const OutputRange& output_range) {
  if (matrices_.empty()) return;
  Passes q_passes;
  Passes expand_passes;
  for (const auto& shared : matrices_) {
    Matrix* const matrix = shared.get();
    append(q_passes, matrix->step.compute_q(), shared);
    q_passes.push_back(Pass::single([matrix] { matrix->own_qt = matrix->step.qt(); }));

    const OpTensor& tensor = matrix->tensor;
    const Range range = output_range(tensor);
    const low_rank::Destination to{tensor.out, {tensor.out.dtype()}, range.first, range.count};
    append(expand_passes,
           {Pass::single([matrix] { matrix->finish(); }),
            reconstruction_pass(&matrix->result, tensor.codec, to)},
           shared);
  }
  std::vector<Stage>& stages = planner_.operation().stages;
  planner_.select_kind(PayloadKind::kLeftFactor);
  planner_.all_reduce({.store = true});
  stages.push_back(compute_stage(std::move(q_passes)));
  planner_.select_kind(PayloadKind::kRightFactor);
  planner_.all_reduce({.store = true});
  stages.push_back(compute_stage(std::move(expand_passes)));
}

}  // namespace thinwire
