#include "measure/launch/cores.hpp"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "hooks/system.hpp"

namespace crossdock::tools {
namespace {

int readTopology(int cpu, const char* name) {
  int value = 0;
  std::ifstream(fmt::format("/sys/devices/system/cpu/cpu{}/topology/{}", cpu, name)) >> value;
  return value;
}

}  // namespace

std::vector<int> cpusByCore() {
  std::vector<std::array<int, 3>> places;
  for (const int cpu : hooks::allowedCpus()) {
    places.push_back({readTopology(cpu, "physical_package_id"), readTopology(cpu, "core_id"), cpu});
  }
  std::sort(places.begin(), places.end());
  std::vector<int> cpus(places.size());
  std::transform(places.begin(), places.end(), cpus.begin(), [](const auto& place) { return place.back(); });
  return cpus;
}

void pinToShare(const std::vector<int>& cpus, int rank, int ranks) {
  const std::size_t share = cpus.size() / ranks;
  if (share == 0) return;
  cpu_set_t mine;
  CPU_ZERO(&mine);
  for (std::size_t i = 0; i < share; ++i) CPU_SET(cpus[rank * share + i], &mine);
  sched_setaffinity(0, sizeof mine, &mine);  // An unpinned rank is only slower.
}

}  // namespace crossdock::tools
