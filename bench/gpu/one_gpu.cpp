#include <fmt/core.h>

#include "crossdock/kernels.hpp"
#include "rig.hpp"

namespace crossdock::bench {
namespace {

constexpr double kTargetShareOfCopy = 0.9;
constexpr double kTargetMicroseconds = 25;

std::int64_t bytesOf(std::initializer_list<Tensor> tensors) {
  std::int64_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += tensor.rows * static_cast<std::int64_t>(tensor.rowBytes());
  return bytes;
}

/// The copy reads and writes as many bytes in all, so that the cache helps both alike.
std::string compareWithCopy(const Rig& rig, std::string_view name, std::int64_t bytes, bool hasTarget,
                            const std::function<void()>& body) {
  const double microseconds = rig.timeInGraph(body);
  const Tensor from = cuda::empty(rig.device(), DType::kUInt8, 1, bytes / 2);
  const Tensor to = cuda::empty(rig.device(), DType::kUInt8, 1, bytes / 2);
  const double copyMicroseconds = rig.timeInGraph([&] { cuda::copy(from, to); });
  const double share = copyMicroseconds / microseconds;
  return fmt::format("| {} | {} | {} | {} | {} | {} |\n", name, rig.show(microseconds, 1),
                     rig.show(1e-3 * bytes / microseconds, 0), rig.show(1e-3 * bytes / copyMicroseconds, 0),
                     rig.show(100 * share, 0), hasTarget ? rig.verdict(share >= kTargetShareOfCopy) : "");
}

}  // namespace

std::string measureBandwidths(const GpuOptions& options) {
  const Rig rig(options, {});
  RoundTrip trip(rig, options.smoke ? 8 : 4096, options.smoke ? 256 : 7168);
  const Tensor& x = trip.x();
  std::string table = fmt::format(
      "## Bandwidth at {} x {}, BF16\n\nBytes read plus written. Scatter and sum are whole calls, with top-{}; their "
      "target is {}% of the copy.\n\n| Kernel | us | GB/s | Copy, GB/s | % of copy | Target |\n"
      "|---|--:|--:|--:|--:|---|\n",
      x.rows, x.cols, kTopk, 100 * kTargetShareOfCopy);

  const Dispatched routed = trip.dispatch();
  const std::int64_t moved = bytesOf({x, routed.rows});
  table += compareWithCopy(rig, "scatter", moved, true, [&] { trip.exchange().dispatch(x, routed.route); });
  table += compareWithCopy(rig, "plan and scatter", moved, false, [&] { (void)trip.dispatch(); });
  table += compareWithCopy(rig, "sum", moved, true, [&] { trip.combine(routed); });
  trip.check();

  const Tensor y = cuda::copyTo(rig.device(), x);
  const Tensor wide = convert(x, DType::kFP32);
  const Tensor factors = dotRows(x, y);
  const Quantized fp8 = quantizeFp8(x);
  const Quantized mxfp8 = quantizeMxfp8(x);
  const auto add = [&](std::string_view name, std::initializer_list<Tensor> touched,
                       const std::function<void()>& body) {
    table += compareWithCopy(rig, name, bytesOf(touched), false, body);
  };
  add("convert to FP32", {x, wide}, [&] { convert(x, wide); });
  add("scale rows", {x, factors, y}, [&] { scaleRows(x, factors, y); });
  add("dot rows", {x, y, factors}, [&] { dotRows(x, y, factors); });
  add("quantise to FP8", {x, fp8.values, fp8.scales},
      [&] { quantizeFp8(x, ScaleFormat::kFloat, fp8.values, fp8.scales); });
  add("quantise to MXFP8", {x, mxfp8.values, mxfp8.scales}, [&] { quantizeMxfp8(x, mxfp8.values, mxfp8.scales); });
  add("dequantise FP8", {fp8.values, fp8.scales, y}, [&] { dequantize(fp8, y); });
  return table;
}

std::string measureLatency(const GpuOptions& options) {
  const Rig rig(options, {});
  RoundTrip trip(rig, options.smoke ? 4 : 128, options.smoke ? 64 : 2048);
  const double microseconds = trip.timeInGraph();
  return fmt::format(
      "## One rank's round trip, in a graph\n\n| Tokens x hidden, top-{} | us | Target on an H100: {} us |\n"
      "|---|--:|---|\n| {} x {} | {} | {} |\n",
      kTopk, kTargetMicroseconds, trip.x().rows, trip.x().cols, rig.show(microseconds, 1),
      rig.verdict(microseconds <= kTargetMicroseconds));
}

}  // namespace crossdock::bench
