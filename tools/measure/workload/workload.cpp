#include "measure/workload/workload.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <limits>

#include "common/model/placement_file.hpp"
#include "common/text.hpp"
#include "crossdock/error.hpp"
#include "hooks/system.hpp"
#include "measure/workload/devices.hpp"

namespace crossdock::tools {
namespace {

constexpr std::int64_t kMaxTokens = 1 << 24;
constexpr std::int64_t kMaxSms = 1 << 16;

std::optional<Given> ifPositive(int value, const std::string& origin) {
  if (value <= 0) return std::nullopt;
  return Given{std::to_string(value), origin};
}

void resolveDevice(const Flag& flag, Workload& workload, Settings& settings) {
  const Given given = flag ? Given{*flag, "--device"} : Given{whyNoGpu() ? "cpu" : "cuda", "default"};
  workload.onGpus = settings.addChoice("device", given, {"cpu", "cuda"}) == "cuda";
  if (const auto reason = flag && workload.onGpus ? whyNoGpu() : std::nullopt) {
    throw Error(ErrorCode::kUnavailable,
                fmt::format("--device cuda is unavailable: {} (--device cpu tests host memory only)", *reason));
  }
  if (const auto sms = fromVariable("EP_NUM_SMS"); sms && workload.onGpus) {
    workload.maxSms = static_cast<int>(settings.addInteger("max_sms", *sms, 1, kMaxSms));
  } else if (sms) {
    settings.notes.emplace_back("EP_NUM_SMS has no effect on the CPU");
  }
  if (fromVariable("EP_NUM_QPS"))
    settings.notes.emplace_back("EP_NUM_QPS has no effect: Crossdock has no such limit to set");
}

Routing resolveRouting(const Given& given, const RowChoice& rows, Settings& settings) {
  Routing routing;
  const std::string word = folded(given.text);
  if (word.size() == trimmed(given.text).size() && (word == "uniform" || word == "skewed")) {
    routing.skewed = word == "skewed";
    settings.values.push_back({"routing", word, given.origin});
    return routing;
  }
  if (std::error_code failure; !std::filesystem::exists(given.text, failure) && !failure) {
    rejectInput(fmt::format("--routing {} is not a file; give uniform, skewed or a CSV file", inQuotes(given.text)));
  }
  routing.file = std::make_shared<RoutingFile>(readRoutingFile(given.text, rows));
  settings.values.push_back({"routing", routing.file->describe(), given.text});
  if (routing.file->repeatsExperts) {
    settings.notes.push_back(fmt::format(
        "the file's {} rows are added up per expert, which evens out the skew of single {}", routing.file->rows,
        routing.file->layer ? "domains; --domain picks one" : "layers; --layer picks one"));
  }
  return routing;
}

/// Reads the routing and the placement, from which --layer picks alike.
void resolveFiles(const WorkloadFlags& flags, int ranks, Workload& workload, Settings& settings) {
  workload.routing = resolveRouting(flagOrDefault("--routing", flags.routing, "uniform"), flags.rows, settings);
  const RoutingFile* file = workload.routing.file.get();
  bool hasLayers = file != nullptr && file->layer;
  if (flags.placement) {
    const auto [layer, placement] = readPlacementFile(*flags.placement, flags.rows.layer);
    if (placement.ranks() != ranks) {
      rejectInput(
          fmt::format("{0} is for {1}, but the job has {2}; start that many, or make it again with "
                      "`crossdock balance --ranks {2}`",
                      *flags.placement, counted(placement.ranks(), "rank"), ranks));
    }
    hasLayers = hasLayers || layer;
    workload.placement = placement;
    const std::string summary = fmt::format("{} on {}, checksum {:08x}", counted(placement.experts(), "expert"),
                                            counted(ranks, "rank"), static_cast<std::uint32_t>(placement.digest()));
    settings.values.push_back({"placement", summary, *flags.placement});
  }
  if (flags.rows.layer && !hasLayers) {
    rejectInput("--layer picks from a --routing or --placement file that has layers; give one, or leave it out");
  }
  if (flags.rows.domain && file == nullptr)
    rejectInput("--domain picks from a --routing file; give one, or leave it out");
  // What they picked is compared instead.
  if (flags.rows.layer) settings.values.push_back({"layer", *flags.rows.layer, "--layer", false});
  if (flags.rows.domain) settings.values.push_back({"domain", *flags.rows.domain, "--domain", false});
}

/// `experts` and `topk` are the settings' values with their origins.
void requireFileFits(const Workload& workload, const std::string& path, const Given& experts, const Given& topk) {
  const RoutingFile& file = *workload.routing.file;
  if (file.highestExpert >= workload.experts) {
    rejectInput(
        fmt::format("{}, line {}: expert {} does not exist among {} ({}), which count from 0; give the model "
                    "that the file was recorded from, or --experts",
                    path, file.lineOfHighest, file.highestExpert, workload.experts, experts.origin));
  }
  if (file.isTrace() && file.topk != workload.topk) {
    rejectInput(fmt::format("{} has {} per token, but top-k is {} ({}); give --topk {}, or another file", path,
                            counted(file.topk, "expert"), workload.topk, topk.origin, file.topk));
  }
  const auto used = std::count_if(file.loads.begin(), file.loads.end(), [](double load) { return load > 0; });
  if (!file.isTrace() && used < workload.topk) {
    rejectInput(fmt::format("{} has {} with a count above 0, but each token needs {} ({}); lower --topk", path,
                            counted(used, "expert"), workload.topk, topk.origin));
  }
}

void resolveShape(const WorkloadFlags& flags, const Model& model, Workload& workload, Settings& settings) {
  const RoutingFile* file = workload.routing.file.get();
  const auto pick = [&](const char* name, const Flag& flag, int ofModel, const char* variable,
                        const std::optional<Given>& ofFile, const char* fallback) {
    return settings.firstOf({fromFlag(name, flag), ifPositive(ofModel, "--model"), fromVariable(variable)})
        .value_or(ofFile.value_or(Given{fallback, "default"}));
  };
  const auto routed = [](int value) { return ifPositive(value, "--routing"); };
  const int expertsOfFile = file != nullptr ? file->highestExpert + 1 : 0;
  const Given hidden = pick("--hidden", flags.hidden, model.hidden, "EP_HIDDEN", {}, "2048");
  const int expertsPlaced = workload.placement ? workload.placement->experts() : 0;
  const Given experts =
      pick("--experts", flags.experts, model.experts, "EP_EXPERTS",
           expertsPlaced > 0 ? ifPositive(expertsPlaced, "--placement") : routed(expertsOfFile), "128");
  const Given topk = pick("--topk", flags.topk, model.topk, "EP_TOPK", routed(file != nullptr ? file->topk : 0), "8");
  const Given tokens = pick("--tokens", flags.tokens, 0, "EP_TOKENS", {}, "128");
  workload.hidden = static_cast<int>(settings.addInteger("hidden", hidden, 1, kMaxHidden));
  workload.experts = static_cast<int>(settings.addInteger("experts", experts, 1, kMaxExperts));
  workload.topk = static_cast<int>(settings.addInteger("topk", topk, 1, kMaxTopk));
  workload.tokens = settings.addInteger("tokens", tokens, 1, kMaxTokens);
  workload.tokensGiven = tokens.origin != "default";

  if (workload.placement && expertsPlaced != workload.experts) {
    rejectInput(
        fmt::format("{0} places {1}, but there are {2} ({3}); make it again with `crossdock balance --experts {2}`",
                    flags.placement.value_or(""), counted(expertsPlaced, "expert"), workload.experts, experts.origin));
  }
  if (file != nullptr) requireFileFits(workload, flags.routing.value_or(""), experts, topk);
  if (file != nullptr && expertsOfFile < workload.experts) {
    settings.notes.push_back(fmt::format("the routing file names no expert from {} on", expertsOfFile));
  }
  // Only a trace can name an expert twice, or none.
  if (workload.topk > workload.experts && (file == nullptr || !file->isTrace())) {
    rejectInput(fmt::format("a token cannot choose {} ({}) of {} ({}); lower --topk or raise --experts", workload.topk,
                            topk.origin, counted(workload.experts, "expert"), experts.origin));
  }
}

void adoptRule(RoutingRule rule, Workload& workload, Settings& settings) {
  if (workload.topk > workload.experts) {
    settings.notes.emplace_back("the model's router is not used, since top-k exceeds the number of experts");
    return;
  }
  if (!rule.fits(workload.experts, workload.topk)) {
    settings.notes.push_back(fmt::format("the model's {} groups are not used, since they do not suit top-{} of {}",
                                         rule.groups, workload.topk, counted(workload.experts, "expert")));
    rule.groups = rule.chosenGroups = 1;
  }
  workload.routing.rule = rule;
  settings.values.push_back({"router", rule.describe(), "--model"});
}

void resolveFormats(const WorkloadFlags& flags, Workload& workload, Settings& settings) {
  Given dtype = flagOrDefault("--dtype", flags.dtype, "bf16");
  for (const auto& [alias, name] :
       {std::pair{"bfloat16", "bf16"}, {"float16", "fp16"}, {"float32", "fp32"}, {"fp8e4m3", "fp8"}}) {
    if (folded(dtype.text) == alias) dtype.text = name;
  }
  const std::string name = settings.addChoice("dtype", dtype, {"bf16", "fp16", "fp32", "fp8"});
  for (const DType type : {DType::kBF16, DType::kFP16, DType::kFP32, DType::kFP8E4M3}) {
    if (nameOf(type).starts_with(name)) workload.dtype = type;
  }
  if (settings.addChoice("layout", flagOrDefault("--layout", flags.layout, "expert"), {"expert", "rank"}) == "rank") {
    workload.layout = Layout::kRank;
  }
  const Given reduction = flagOrDefault("--reduction", flags.reduction, "exact");
  if (settings.addChoice("reduction", reduction, {"exact", "nested"}) == "nested") {
    workload.reduction = Reduction::nested();
  }
}

}  // namespace

double Workload::bytesPerRank(int ranks) const {
  constexpr double kTableBytesPerSlot = 64;
  const double received = layout == Layout::kExpert ? topk : std::min(topk, ranks);
  // A token's own row, going out and coming back, and those that it becomes: received, and made by the experts.
  const double rows = 2 + 2 * received;
  return static_cast<double>(tokens) * (rows * hidden * sizeOf(combineType()) + kTableBytesPerSlot * topk);
}

std::string Workload::describeRows() const {
  return fmt::format("hidden {}, {}, top-{} of {}, {} layout, {} reduction", hidden, nameOf(dtype), topk,
                     counted(experts, "expert"), layoutName(), reductionName());
}

Workload resolveWorkload(const WorkloadFlags& flags, int ranks, Settings& settings) {
  Workload workload;
  const Model model = flags.model ? findModel(*flags.model) : Model{};
  // Ranks may keep the same model at different paths; what it sets is compared instead.
  if (flags.model) settings.values.push_back({"model", model.name, "--model", false});
  resolveFiles(flags, ranks, workload, settings);
  resolveShape(flags, model, workload, settings);
  if (flags.model) adoptRule(model.rule, workload, settings);
  if (!model.assumption.empty()) settings.notes.push_back(model.assumption);
  resolveFormats(flags, workload, settings);
  workload.seed = settings.addInteger("seed", flagOrDefault("--seed", flags.seed, "4242"), 0,
                                      std::numeric_limits<std::int64_t>::max());
  resolveDevice(flags.device, workload, settings);
  return workload;
}

void requireMemoryFor(const Workload& workload, int ranks, int localRanks) {
  const double needed = workload.bytesPerRank(ranks) * localRanks;
  const auto available = static_cast<double>(hooks::availableMemory());
  if (needed <= available) return;
  rejectInput(
      fmt::format("{} of {} (hidden {}, top-{}) would need about {} on this machine, which has {} available; "
                  "lower --tokens, --hidden or the number of ranks",
                  counted(localRanks, "rank"), counted(workload.tokens, "token"), workload.hidden, workload.topk,
                  formatBytes(needed), formatBytes(available)));
}

}  // namespace crossdock::tools
