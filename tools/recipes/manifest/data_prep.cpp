// A Job that downloads a model to where the recipe will look for it.

#include <fmt/core.h>

#include <filesystem>

#include "common/document/document.hpp"
#include "common/text.hpp"
#include "recipes/manifest/deployment.hpp"
#include "recipes/manifest/pods.hpp"

namespace crossdock::tools::manifest {
namespace {

std::string checkedModel(const Given& given) {
  constexpr std::string_view kWanted = "a model on Hugging Face, as OWNER/NAME";
  std::string model = checkedWord(given, "_-./", 200, kWanted);
  const Words parts = splitList(model, '/');
  if (parts.size() != 2 || parts[1].empty() || model.find_first_of("-./") == 0) rejectWord(given, kWanted);
  return model;
}

std::string modelToStage(const Flags& flags, const Container& container) {
  const Node* named = container.fromRecipe("policy.model_name");
  if (named == nullptr) {
    if (!flags.model) rejectInput("there is nothing to stage; give --recipe, or --model");
    return checkedModel({*flags.model, "--model"});
  }
  const std::string origin = named->place().describe() + ": policy.model_name";
  if (const auto folder = container.weightsFolder()) {
    const std::filesystem::path tail = std::filesystem::path(*folder).lexically_relative(container.mount + "/models");
    if (std::distance(tail.begin(), tail.end()) != 2 || *tail.begin() == "..") {
      if (flags.model) return checkedModel({*flags.model, "--model"});
      named->reject(fmt::format("{} does not say which model it holds; give --model, or use {}/models/OWNER/NAME",
                                inQuotes(*folder), container.mount));
    }
    if (flags.model && *flags.model != tail.string()) {
      named->reject(fmt::format("--model {} would put other weights in {}; leave out the flag", inQuotes(*flags.model),
                                inQuotes(*folder)));
    }
    return checkedModel({tail.string(), origin});
  }
  if (flags.model && *flags.model != named->text()) {
    named->reject(fmt::format("the recipe would load {}, not --model {}; leave out the flag", inQuotes(named->text()),
                              inQuotes(*flags.model)));
  }
  return checkedModel({named->text(), origin});
}

Words downloadCommand(const Flags& flags, const Container& container, Notes& notes) {
  const std::string model = modelToStage(flags, container);
  const auto folder = container.weightsFolder();
  Words words{"crossdock", "run", "--", "hf", "download", model};
  if (folder) words.insert(words.end(), {"--local-dir", *folder});
  if (!flags.revision) {
    notes.push_back(fmt::format("{} is staged as its main branch is on that day; --revision pins a commit", model));
    return words;
  }
  constexpr std::size_t kCommitDigits = 40;
  const std::string& revision = *flags.revision;
  if (revision.size() != kCommitDigits || revision.find_first_not_of("0123456789abcdef") != std::string::npos)
    rejectInput(fmt::format("--revision is {}; give all 40 digits of a commit, since names move", inQuotes(revision)));
  if (!folder) {
    rejectInput(
        fmt::format("a job that loads {0} by name gets its main branch, not --revision; give a --recipe whose "
                    "policy.model_name is {1}/models/{0}",
                    model, container.mount));
  }
  words.insert(words.end(), {"--revision", revision});
  return words;
}

}  // namespace

std::string dataPrepJob(const Flags& flags, Notes& notes) {
  const Container container = containerOf(flags);
  Pod pod(flags, container, "download", downloadCommand(flags, container, notes), {{"NVIDIA_VISIBLE_DEVICES", "void"}});
  pod.reserve(Node::map({{"cpu", "4"}, {"memory", "16Gi"}}));
  pod.avoidGpuNodes();
  pod.spec().set("restartPolicy", "Never");
  noteUnpinnedImage(container.image, notes);
  // A second attempt goes on where the first stopped.
  const Node spec = Node::map({{"backoffLimit", 2}, {"template", Node::map({{"spec", pod.spec()}})}});
  return writeYaml(Node::map({{"apiVersion", "batch/v1"},
                              {"kind", "Job"},
                              {"metadata", metadataOf(flags, container.name + "-data-prep")},
                              {"spec", spec}}));
}

}  // namespace crossdock::tools::manifest
