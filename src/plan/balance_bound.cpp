#include <algorithm>

#include "plan/balance.hpp"

namespace crossdock::plan {
namespace {

/// The bounds for ranks that own at least `each` experts, once `blanks` experts without load have been added.
std::int64_t boundForRanksOf(const Packing& packing, std::int64_t each, std::int64_t blanks) {
  const std::int64_t ranks = packing.ranks;
  const auto lightest = [&](std::int64_t count) { return packing.lightest(count - blanks); };
  std::int64_t bound = 0;

  // Of the heaviest (n - 1) * ranks + 1 experts, some rank owns n. At best its others are the lightest.
  for (std::int64_t n = 1, among = 1; among <= packing.experts; ++n, among += ranks) {
    bound = std::max(bound, packing.heaviest(among) - packing.heaviest(among - n) + lightest(each - n));
  }
  for (int n = 1; n <= std::min(packing.ranks, packing.experts); ++n) {
    // Some n ranks own the n heaviest experts and this many others, and one of them has at least their mean load.
    const std::int64_t others = n * (each - 1);
    bound = std::max(bound, (packing.heaviest(n) + lightest(others) + n - 1) / n);
    // One of those n experts shares its rank with another of them, or else with the heaviest of the others.
    if (each < 2) continue;
    bound = std::max(bound, packing.load(n - 1) + lightest(others) - lightest(others - 1) + lightest(each - 2));
  }
  return bound;
}

}  // namespace

std::int64_t boundOnMaxLoad(const Packing& packing) {
  const std::int64_t mean = (packing.heaviest(packing.experts) + packing.ranks - 1) / packing.ranks;
  const std::int64_t vacancies = std::int64_t{packing.most} * packing.ranks - packing.experts;
  return std::max(
      {mean, boundForRanksOf(packing, packing.fewest, 0), boundForRanksOf(packing, packing.most, vacancies)});
}

}  // namespace crossdock::plan
