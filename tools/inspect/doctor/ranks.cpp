// What differs between the ranks of a job.

#include <set>

#include "common/job/wire.hpp"
#include "common/ranks/gather.hpp"
#include "common/ranks/plan.hpp"
#include "crossdock/environment.hpp"
#include "inspect/doctor/examination.hpp"

namespace crossdock::tools::doctor {
namespace {

/// What some ranks have in common: all of their traits and findings.
struct Party {
  std::vector<int> ranks{};
  std::map<std::string, Trait> traits{};
  std::vector<std::pair<std::string, Finding>> findings{};
};

std::string encode(const Examination& examination) {
  hooks::Encoder out;
  out.put(static_cast<std::uint32_t>(examination.traits.size()));
  for (const auto& [name, trait] : examination.traits) out.putText(name).putText(trait.value).put(trait.severity);
  for (const Result& result : examination.results) {
    for (const Finding& finding : result.findings) {
      out.putText(result.name).put(finding.severity).putText(finding.message).putText(finding.remedy);
      out.put(static_cast<std::uint8_t>(finding.unverified));
    }
  }
  return out.text();
}

Party decode(const std::string& bytes) {
  Party party;
  hooks::Decoder in(bytes);
  const auto severity = [&] { return std::min(in.get<Severity>(), Severity::kError); };
  for (auto count = in.get<std::uint32_t>(); count > 0; --count) {
    const std::string name = in.getText();
    party.traits[name] = {in.getText(), severity()};
  }
  while (!in.empty()) {
    std::string check = in.getText();
    party.findings.emplace_back(std::move(check),
                                Finding{severity(), in.getText(), in.getText(), in.get<std::uint8_t>() != 0});
  }
  return party;
}

/// In a healthy job all ranks are alike, so only digests travel, however many ranks there are.
std::vector<Party> gatherParties(const Group& group, const std::string& mine) {
  const std::vector<job::Digest> digests = gather(group, job::digestOf(mine));
  std::map<job::Digest, std::vector<int>> alike;
  for (int rank = 0; rank < group.size; ++rank) alike[digests[rank]].push_back(rank);
  const bool speaks = alike.at(digests[group.rank]).front() == group.rank;
  const std::vector<std::string> records =
      alike.size() == 1 ? std::vector{mine} : allGatherStrings(group, speaks ? mine : "");
  std::vector<Party> parties;
  for (int rank = 0; rank < group.size; ++rank) {
    const std::vector<int>& ranks = alike.at(digests[rank]);
    if (ranks.front() != rank) continue;
    parties.push_back(decode(records.at(rank)));
    parties.back().ranks = ranks;
  }
  return parties;
}

void addRanks(std::vector<int>& ranks, const std::vector<int>& more) {
  ranks.insert(ranks.end(), more.begin(), more.end());
  std::ranges::sort(ranks);
}

void mergeFindings(const std::vector<Party>& parties, std::vector<Result>& results) {
  for (Result& result : results) {
    result.findings.clear();
    for (const Party& party : parties) {
      for (const auto& [check, finding] : party.findings) {
        if (check != result.name) continue;
        const auto same = [&, &next = finding](const Finding& other) {
          return other.message == next.message && other.severity == next.severity &&
                 other.ranks.front() != party.ranks.front();
        };
        const auto known = std::ranges::find_if(result.findings, same);
        addRanks((known == result.findings.end() ? result.findings.emplace_back(finding) : *known).ranks, party.ranks);
      }
    }
  }
}

std::string describeRanks(const std::vector<int>& ranks, const std::vector<std::string>& machines) {
  constexpr std::size_t kMostNamed = 3;
  std::set<std::string> names;
  for (const int rank : ranks) names.insert(machines[rank]);
  return fmt::format("{} ({})", formatRanks(ranks),
                     names.size() > kMostNamed ? counted(std::ssize(names), "node")
                                               : joined(std::vector(names.begin(), names.end()), ", "));
}

void findDifference(const std::string& name, const std::vector<Party>& parties,
                    const std::vector<std::string>& machines, Result& result) {
  constexpr std::size_t kMostShown = 4;
  std::map<std::string, std::vector<int>> byValue;
  Severity severity = Severity::kNote;
  for (const Party& party : parties) {
    const auto trait = party.traits.find(name);
    if (trait != party.traits.end()) severity = std::max(severity, trait->second.severity);
    addRanks(byValue[trait == party.traits.end() ? "absent" : trait->second.value], party.ranks);
  }
  if (byValue.size() == 1) return;

  // The most common value first; in a tie, the lowest rank's.
  std::vector<std::pair<std::string, std::vector<int>>> values(byValue.begin(), byValue.end());
  std::ranges::sort(values, [](const auto& a, const auto& b) {
    return a.second.size() != b.second.size() ? a.second.size() > b.second.size() : a.second < b.second;
  });
  std::vector<std::string> parts;
  std::vector<int> odd;
  for (const auto& [value, ranks] : values) {
    if (!parts.empty()) addRanks(odd, ranks);
    if (parts.size() < kMostShown) parts.push_back(fmt::format("{} on {}", value, describeRanks(ranks, machines)));
  }
  if (values.size() > kMostShown) parts.push_back(counted(std::ssize(values) - std::ssize(parts), "other value"));
  result.findings.push_back({severity, fmt::format("{} differs: {}", name, joined(parts, "; ")),
                             severity == Severity::kError
                                 ? "make it the same on all ranks"
                                 : "make it the same on all ranks, unless the difference is meant",
                             false, odd});
}

}  // namespace

void compareRanks(const Group& group, const Launch& launch, Examination& examination) {
  const std::vector<std::string> machines = gatherMachineNames(group, readText(Variable::kNode).value_or(""));
  const std::int64_t nodes = std::ssize(std::set(machines.begin(), machines.end()));
  Result& result = examination.results.back();
  if (launch.expectedNodes && launch.expectedNodes != nodes) {
    result.find(Severity::kError,
                fmt::format("{} asks for {}, but the ranks run on {}", launch.expectedNodesOrigin,
                            counted(*launch.expectedNodes, "node"), nodes),
                "start the job on that many, or correct the variable");
  }

  const std::vector<Party> parties = gatherParties(group, encode(examination));
  examination.ranks = group.size;
  mergeFindings(parties, examination.results);
  std::set<std::string> names;
  for (const Party& party : parties) {
    for (const auto& entry : party.traits) names.insert(entry.first);
  }
  for (const std::string& name : names) findDifference(name, parties, machines, result);
  result.state(fmt::format("compared {} on {}; the details above are rank {}'s", counted(group.size, "rank"),
                           counted(nodes, "node"), group.rank));
}

}  // namespace crossdock::tools::doctor
