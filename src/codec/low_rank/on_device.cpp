#include "codec/low_rank/on_device.h"

#include <vector>

#include "codec/gpu/launcher.h"

namespace thinwire::low_rank::on_device {
namespace {

using gpu::Memory;
using gpu::runtime;

float* floats(const Memory& memory) { return reinterpret_cast<float*>(memory.get()); }

template <class Values>
Memory upload(const Values& values, Place place) {
  return gpu::upload(std::as_bytes(values.padded()), place);
}

void download(Matrix& matrix, const Memory& from, Place place) {
  gpu::download(std::as_writable_bytes(std::span(matrix.all().data, matrix.padded().size())),
                from.get(), place);
}

// Returns an orthonormalized copy of the vectors on the device. The flag in `status` is set if any
// vector was dependent.
Memory orthonormalized(const Matrix& vectors, float* transposed, const gpu::StatusBuffer& status,
                       Place place) {
  Memory copy = upload(vectors, place);
  const Memory scratch =
      gpu::allocate(vectors.rows() * (vectors.columns() + 2) * sizeof(double), place);
  runtime().launch(gpu::Orthonormalize{floats(copy), vectors.all().stride, vectors.columns(),
                                       vectors.rows(), reinterpret_cast<double*>(scratch.get()),
                                       transposed, &status.on_device()->flagged},
                   1, place);
  return copy;
}

void launch(gpu::Reconstruct job, const Factors& factors, const Rounding& rounding, Place place) {
  const Memory p = upload(factors.p(), place);
  const Memory q = upload(factors.q(), place);
  job.p = floats(p);
  job.q = floats(q);
  job.rows = factors.p().columns();
  job.columns = factors.q().columns();
  job.rank = factors.p().rows();
  job.precision = rounding.dtype;
  job.clamps = rounding.clamps;
  runtime().launch(
      job, ceil_div(ceil_div(job.rows, kBlockRows) * job.columns, gpu::Reconstruct::kThreads),
      place);
}

}  // namespace

void compute_p(const TensorView& x, std::size_t skip, const Feedback& feedback, Matrix& qt,
               std::uint64_t seed, Matrix& pt) {
  const Place place = x.place();
  const std::size_t rank = qt.rows();
  const Operand input = Operand::dense(x, skip);
  gpu::Launcher launcher(place);
  launcher.add({.count = pt.columns() * qt.columns(),
                .inputs = {&input, 1},
                .encoded = feedback.after,
                .feedback = {.before = feedback.before, .gain = feedback.gain}},
               nullptr);
  launcher.launch();

  const gpu::StatusBuffer status(place);
  Memory q = gpu::allocate(qt.columns() * rank * sizeof(float), place);
  orthonormalized(qt, floats(q), status, place);
  // The host redraws dependent vectors. That happens in a codec stream's first call, and rarely
  // later.
  if (status.read().flagged != 0) {
    orthonormalize(qt, seed);
    std::vector<float> redrawn(qt.columns() * rank);
    transpose(qt.all(), rank, qt.columns(), {redrawn.data(), rank});
    q = gpu::upload(std::as_bytes(std::span(redrawn)), place);
  }
  const Memory product = upload(pt, place);
  const auto* const a = reinterpret_cast<const float*>(feedback.after->bytes);
  runtime().launch(gpu::Project{a, floats(q), floats(product), pt.all().stride, pt.columns(),
                                qt.columns(), rank},
                   ceil_div(pt.columns() * rank, gpu::Project::kThreads), place);
  download(pt, product, place);
}

void compute_q(const float* a, Matrix& pt, Matrix& qt, Place place) {
  using gpu::ProjectBack;
  const Memory p = orthonormalized(pt, nullptr, gpu::StatusBuffer(place), place);
  const Memory q = upload(qt, place);
  runtime().launch(
      ProjectBack{a, floats(p), floats(q), pt.all().stride, qt.all().stride, pt.columns(),
                  qt.columns(), qt.rows()},
      ceil_div(qt.columns(), ProjectBack::kColumns) * ceil_div(qt.rows(), ProjectBack::kRanks),
      place);
  download(pt, p, place);
  download(qt, q, place);
}

bool subtract_sent(const SentFactors& sent, float* a, Place place) {
  const gpu::StatusBuffer status(place);
  const std::size_t count = sent.factors->p().columns() * sent.factors->q().columns();
  launch({.count = count, .residual = a, .non_finite = &status.on_device()->flagged}, *sent.factors,
         sent.rounding, place);
  return status.read().flagged == 0;
}

void reconstruct(const Factors& factors, const Destination& to) {
  std::byte* const out = to.out.data() + to.skip * item_size(to.out.dtype());
  launch({.first = to.first, .count = to.count, .out = out, .dtype = to.out.dtype()}, factors,
         to.rounding, to.out.place());
  runtime().synchronize(to.out.place());
}

}  // namespace thinwire::low_rank::on_device
