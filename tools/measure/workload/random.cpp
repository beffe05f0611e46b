#include "measure/workload/random.hpp"

#include <cmath>
#include <numbers>
#include <vector>

// Only operations that IEEE 754 defines exactly appear here.

namespace crossdock::tools {

std::span<const float> normalTable() {
  static const std::vector<float> table = [] {
    Random random(0, Stream::kNormalTable);
    std::vector<float> values;
    while (values.size() < 1 << 16) {  // Marsaglia's polar method.
      const double u = 2 * random.uniform() - 1;
      const double v = 2 * random.uniform() - 1;
      const double s = u * u + v * v;
      if (s >= 1 || s == 0) continue;
      const double factor = std::sqrt(-2 * portableLog(s) / s);
      values.push_back(static_cast<float>(u * factor));
      values.push_back(static_cast<float>(v * factor));
    }
    return values;
  }();
  return table;
}

double portableExp(double x) {
  const double twos = std::floor(x * std::numbers::log2e + 0.5);
  const double rest = x - twos * std::numbers::ln2;
  double series = 1;
  for (int n = 12; n > 0; --n) series = 1 + series * (rest / n);
  return std::ldexp(series, static_cast<int>(twos));
}

double portableLog(double x) {
  int twos = 0;
  const double fraction = std::frexp(x, &twos) * std::numbers::sqrt2;
  const double z = (fraction - 1) / (fraction + 1);
  double series = 0;
  for (int n = 17; n > 0; n -= 2) series = 1.0 / n + series * (z * z);
  return 2 * z * series + (twos - 0.5) * std::numbers::ln2;
}

}  // namespace crossdock::tools
