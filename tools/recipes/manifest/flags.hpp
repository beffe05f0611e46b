#pragma once

#include <string>
#include <vector>

#include "common/input/settings.hpp"

namespace crossdock::tools::manifest {

/// Those of all three commands. Each declares the ones that mean something to it.
struct Flags {
  Flag name{}, image{}, recipe{}, mount{};
  std::vector<std::string> variables{}, secrets{};

  Flag nodes{}, instanceType{}, profile{}, gpusPerNode{};
  std::vector<std::string> scripts{};
  bool deterministic = false;

  Flag space{}, claim{}, pullSecret{};
  Flag rayVersion{}, cpus{}, memory{}, hugePages{}, nicResource{}, gdrdrvResource{}, tcpxoImage{};

  bool noGates = false;
  std::vector<std::string> command{};

  Flag model{}, revision{};
};

}  // namespace crossdock::tools::manifest
