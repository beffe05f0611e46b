#pragma once

// The flags, checked and completed. Nothing in this folder reads the variables or devices of the machine that it runs
// on: what depends on a node is left to `crossdock run` on that node.

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/document/node.hpp"
#include "recipes/manifest/flags.hpp"
#include "recipes/manifest/instances.hpp"

namespace crossdock::tools::manifest {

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

/// Returns the text if it has 1 to `longest` characters, each a letter, a digit or one of `others`.
std::string checkedWord(const Given& given, std::string_view others, std::size_t longest, std::string_view wanted);
/// A name that Kubernetes takes for any object.
std::string checkedName(const Given& given, std::size_t longest = 63);
std::string checkedImage(const Given& given);

}  // namespace crossdock::tools::manifest
