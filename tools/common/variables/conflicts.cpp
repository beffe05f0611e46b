// What is wrong with values, alone or together. Names are judged elsewhere.

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "common/text.hpp"
#include "common/variables/names.hpp"

namespace crossdock::tools {
namespace {

using Kind = VariableProblem::Kind;

struct Range {
  std::string_view name;
  std::int64_t least;
  std::int64_t most;
};

constexpr std::array kRanges{Range{"NCCL_IB_GID_INDEX", -1, 255}, Range{"NCCL_IB_QPS_PER_CONNECTION", 1, 128},
                             Range{"NCCL_IB_RETRY_CNT", 0, 7},    Range{"NCCL_IB_SL", -1, 15},
                             Range{"NCCL_IB_TIMEOUT", 0, 32},     Range{"NCCL_GIN_TYPE", -1, 5}};

class Rules {
 public:
  Rules(const VariableValues& values, std::vector<VariableProblem>& problems) : values_(values), problems_(problems) {}

  void checkSpelling(const std::string& name, const std::string& value) {
    const bool quoted = value.size() >= 2 && (value[0] == '"' || value[0] == '\'') && value.back() == value[0];
    const auto known = knownNames().find(name);
    const bool isSwitch = known != knownNames().end() && known->second.reader == Reader::kNccl &&
                          (name.ends_with("_ENABLE") || name.ends_with("_DISABLE"));
    if (value.ends_with('\r')) {
      add(Kind::kBadValue, Severity::kWarning, name, "ends in a carriage return, which is taken as part of the value",
          "save the file that sets it with Unix line endings");
    } else if (quoted) {
      add(Kind::kBadValue, Severity::kWarning, name, "has quotes as part of its value",
          "remove them: only a shell strips quotes, not an env file or nccl.conf");
    } else if (isSwitch && !text(name).empty() && !number(name)) {
      add(Kind::kBadValue, Severity::kWarning, name, "is not the number that NCCL expects", "set it to 0 or 1");
    } else {
      checkRange(name);
    }
  }

  void checkNccl() {
    for (const auto& [least, most] : {std::pair{"NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS"},
                                      {"NCCL_MIN_P2P_NCHANNELS", "NCCL_MAX_P2P_NCHANNELS"},
                                      {"NCCL_MIN_CTAS", "NCCL_MAX_CTAS"}}) {
      if (number(most) > 0 && number(least) > number(most)) {
        add(Kind::kConflict, Severity::kWarning, least, "exceeds " + show(most), "lower the one or raise the other");
      }
    }
    if (number("NCCL_IB_DISABLE") == 1) {
      if (folded(text("NCCL_NET")) == "ib") {
        add(Kind::kConflict, Severity::kError, "NCCL_NET", "asks for the network that NCCL_IB_DISABLE=1 turns off",
            "unset one of them");
      }
      for (const char* name : {"NCCL_IB_HCA", "NCCL_IB_GID_INDEX"}) {
        if (!text(name).empty()) idle(name, "NCCL_IB_DISABLE=1 turns InfiniBand and RoCE off");
      }
    }
    if (folded(text("NCCL_NET_PLUGIN")) == "none") {
      for (const char* prefix : {"OFI_NCCL_", "NCCL_FASTRAK_"}) idleAll(prefix, "NCCL_NET_PLUGIN=none loads no plugin");
    }
  }

  void checkGin() {
    if (number("NCCL_GIN_TYPE") <= 0) return;
    if (number("NCCL_GIN_ENABLE") == 0) {
      return add(Kind::kConflict, Severity::kNote, "NCCL_GIN_TYPE",
                 "chooses a backend, but NCCL_GIN_ENABLE=0 turns GIN off",
                 "unset NCCL_GIN_ENABLE if the job needs GPU-initiated networking");
    }
    if (number("NCCL_GIN_TYPE") == 5 && number("NCCL_SYM_GIN_KERNELS_ENABLE") != 0) {
      add(Kind::kConflict, Severity::kError, "NCCL_GIN_TYPE",
          "selects EFA-GDA, which NCCL's symmetric kernels cannot use", "also set NCCL_SYM_GIN_KERNELS_ENABLE=0");
    }
    idleAll("NVSHMEM_", show("NCCL_GIN_TYPE") + " selects NCCL's networking, which does not pass through NVSHMEM");
  }

  void checkLibfabric() {
    for (const char* name : {"FI_EFA_MTU_SIZE", "FI_EFA_TX_IOV_LIMIT", "FI_EFA_RX_IOV_LIMIT"}) {
      if (values_.contains(name)) add(Kind::kConflict, Severity::kError, name, "makes libfabric 2.6 abort", "unset it");
    }
    const std::string wanted = providerFamily(text("CROSSDOCK_PROVIDER"));
    if (!wanted.empty() && !libfabricAllows(values_, wanted)) {
      add(Kind::kConflict, Severity::kError, "FI_PROVIDER", "hides the provider of " + show("CROSSDOCK_PROVIDER"),
          "make them agree, or unset FI_PROVIDER");
    }
    if (!libfabricAllows(values_, "efa")) return idleAll("FI_EFA_", show("FI_PROVIDER") + " leaves EFA out");
    if (wanted != "efa" && providerFamily(text("FI_PROVIDER")) != "efa") return;
    if (values_.contains("RDMAV_FORK_SAFE")) {
      add(Kind::kConflict, Severity::kWarning, "RDMAV_FORK_SAFE", "is against AWS's advice for EFA",
          "unset it, and set FI_EFA_USE_HUGE_PAGE=0 if fork runs out of memory");
    }
    if (!text("NCCL_BUFFSIZE").empty()) {
      add(Kind::kConflict, Severity::kNote, "NCCL_BUFFSIZE", "overrides the size that aws-ofi-nccl chooses for EFA",
          "unset it, unless you have measured a gain");
    }
  }

 private:
  [[nodiscard]] std::string_view text(const std::string& name) const { return valueOf(values_, name); }
  [[nodiscard]] std::optional<std::int64_t> number(const std::string& name) const { return parseInteger(text(name)); }
  [[nodiscard]] std::string show(const std::string& name) const { return showVariable(name, values_.at(name)); }

  void checkRange(const std::string& name) {
    for (const Range& range : kRanges) {
      if (range.name != name || text(name).empty() || (number(name) >= range.least && number(name) <= range.most))
        continue;
      add(Kind::kBadValue, Severity::kWarning, name, "is out of range",
          fmt::format("give a whole number from {} to {}", range.least, range.most));
    }
  }

  void add(Kind kind, Severity severity, const std::string& name, const std::string& what, std::string remedy) {
    // The first thing said of a variable is the one to act on. An unknown one's value may also be a secret.
    const auto same = [&](const VariableProblem& other) {
      return other.variable == name && other.severity >= severity;
    };
    if (std::ranges::any_of(problems_, same)) return;
    problems_.push_back({kind, severity, name, show(name) + ' ' + what, std::move(remedy)});
  }

  void idle(const std::string& name, const std::string& cause) {
    add(Kind::kNoEffect, Severity::kWarning, name, "has no effect: " + cause, "remove it wherever it is set");
  }

  /// Passes over names that only say where a library is installed.
  void idleAll(std::string_view prefix, const std::string& cause) {
    constexpr std::array kInstallation{"_VERSION", "_HOME", "_DIR", "_PREFIX", "_ROOT"};
    for (const auto& entry : values_) {
      const auto ends = [&](const char* ending) { return entry.first.ends_with(ending); };
      if (entry.first.starts_with(prefix) && std::ranges::none_of(kInstallation, ends)) {
        idle(entry.first, cause);
      }
    }
  }

  const VariableValues& values_;
  std::vector<VariableProblem>& problems_;
};

}  // namespace

void findConflicts(const VariableValues& values, std::vector<VariableProblem>& problems) {
  Rules rules(values, problems);
  for (const auto& [name, value] : values) {
    if (isTransportVariable(name)) rules.checkSpelling(name, value);
  }
  rules.checkNccl();
  rules.checkGin();
  rules.checkLibfabric();
}

}  // namespace crossdock::tools
