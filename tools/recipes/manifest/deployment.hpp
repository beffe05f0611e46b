#pragma once

// The flags, checked and completed. Nothing in this folder reads the variables or devices of the machine that it runs
// on: what depends on a node is left to `crossdock run` on that node.

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <span>
#include "common/document/node.hpp"
#include "common/input/settings.hpp"
#include "common/report.hpp"
#include "inspect/environment/profile.hpp"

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

/// Something that a Kubernetes device plugin hands out.
struct DeviceResource {
  std::string name{};  ///< Empty if none is needed.
  int count = 0;
};

struct Instance {
  std::string name;
  std::string summary;
  Fabric fabric;
  std::string profile;                    ///< The default.
  std::vector<std::string> nodeLabels{};  ///< Values of node.kubernetes.io/instance-type. Empty for any node.
  DeviceResource nics{};
  int hugePagesMib = 0;
  int gpus = 8;
  int cpus = 90;
  int memoryGib = 1024;
};

[[nodiscard]] std::span<const Instance> instances();

/// By its name or by its cloud's. Throws kInvalidArgument.
[[nodiscard]] const Instance& findInstance(std::string_view name);

using Words = std::vector<std::string>;
/// What the user should know, though it stops nothing.
using Notes = std::vector<std::string>;

/// Where a Kubernetes Secret keeps a variable's value.
struct SecretKey {
  std::string secret, key;
};

/// What every process of a deployment is started in.
struct Container {
  std::string name;
  std::string image;  ///< Empty if none was given.
  std::string mount;  ///< Where shared storage appears.
  std::map<std::string, std::string> variables{};
  std::map<std::string, SecretKey> secrets{};
  std::optional<Node> recipe{};

  /// The recipe's value, or null. Throws kInvalidArgument for a reference, which may need the job's environment.
  [[nodiscard]] const Node* fromRecipe(std::string_view path) const;
  /// The folder in which the recipe expects its weights, or nothing if it names a model on the hub.
  [[nodiscard]] std::optional<std::string> weightsFolder() const;
  /// Hugging Face's cache, which holds NeMo-RL's converted checkpoints too.
  [[nodiscard]] std::string hubCache() const { return mount + "/huggingface"; }
};

struct Cluster {
  Instance instance;  ///< With the GPUs that were asked for.
  int nodes = 0;
  Profile profile{};  ///< Of a file on the nodes, only the path and the instance's fabric are known.
  Words scripts{};
  bool deterministic = false;

  [[nodiscard]] int ranksPerNode() const { return instance.gpus > 0 ? instance.gpus : 1; }
  [[nodiscard]] bool usesRdma() const;
  [[nodiscard]] bool needsGdrdrv() const;
  /// NNODES and GPUS_PER_NODE.
  [[nodiscard]] std::map<std::string, std::string> counts() const;
  /// `crossdock run ... --`.
  [[nodiscard]] Words runWords() const;
};

/// These throw kInvalidArgument.
[[nodiscard]] Container containerOf(const Flags& flags);
[[nodiscard]] Cluster clusterOf(const Flags& flags, const Container& container, Notes& notes);

[[noreturn]] void rejectWord(const Given& given, std::string_view wanted);
/// Returns the text if it has 1 to `longest` characters, each a letter, a digit or one of `others`.
std::string checkedWord(const Given& given, std::string_view others, std::size_t longest, std::string_view wanted);
/// A name that Kubernetes takes for any object.
std::string checkedName(const Given& given, std::size_t longest = 63);
std::string checkedImage(const Given& given);

/// That of the image in deploy/nemo-rl.
inline constexpr std::string_view kDefaultRayVersion = "2.58.0";

/// Each returns the manifest's text, or throws kInvalidArgument.
using Writer = std::string (*)(const Flags&, Notes&);
[[nodiscard]] std::string rayCluster(const Flags& flags, Notes& notes);
[[nodiscard]] std::string batchScript(const Flags& flags, Notes& notes);
[[nodiscard]] std::string dataPrepJob(const Flags& flags, Notes& notes);

/// `crossdock manifest KIND`.
ExitCode printManifest(std::string_view kind, Writer writer, const Flags& flags, const Publish& publish);

}  // namespace crossdock::tools::manifest
