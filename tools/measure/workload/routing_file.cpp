#include "measure/workload/routing_file.hpp"

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "common/input/csv.hpp"
#include "common/input/text_file.hpp"
#include "common/model/labels.hpp"
#include "common/model/model.hpp"
#include "common/text.hpp"
#include "measure/workload/row_sorter.hpp"

namespace crossdock::tools {
namespace {

constexpr double kMaxWeight = 1000;
constexpr std::int64_t kMaxCount = 1'000'000'000'000'000;

std::size_t countNumbered(const CsvReader& csv, std::string_view stem) {
  return std::count_if(csv.columns().begin(), csv.columns().end(), [&](std::string_view name) {
    return name.starts_with(stem) && parseInteger(name.substr(stem.size()));
  });
}

/// The columns stem_0, stem_1 and so on.
std::vector<std::size_t> numberedColumns(const CsvReader& csv, std::string_view stem) {
  std::vector<std::size_t> columns(countNumbered(csv, stem));
  if (columns.size() > kMaxTopk) csv.reject(fmt::format("there are more than {} {} columns", kMaxTopk, stem));
  for (std::size_t slot = 0; slot < columns.size(); ++slot) {
    const auto column = csv.find(fmt::format("{}_{}", stem, slot));
    if (!column)
      csv.reject(fmt::format("column {}_{} is missing; number the columns from 0, without gaps", stem, slot));
    columns[slot] = *column;
  }
  return columns;
}

int readExpert(const CsvReader& csv, std::size_t column, int least, RoutingFile& file) {
  const auto expert = static_cast<int>(csv.integer(column, least, kMaxExperts - 1));
  if (expert > file.highestExpert) {
    file.highestExpert = expert;
    file.lineOfHighest = csv.line();
  }
  return expert;
}

/// Null if the current row is not chosen.
RoutingFile* fileOfRow(RowSorter& sorter, std::vector<RoutingFile>& files) {
  const auto part = sorter.partOfRow();
  if (!part) return nullptr;
  if (*part == files.size()) files.emplace_back().layer = sorter.layerOfPart(*part);
  ++files[*part].rows;
  return &files[*part];
}

std::vector<RoutingFile> readTrace(CsvReader& csv, RowSorter& sorter) {
  const std::vector<std::size_t> experts = numberedColumns(csv, "expert");
  const std::vector<std::size_t> weights = numberedColumns(csv, "weight");
  if (!weights.empty() && weights.size() != experts.size()) {
    csv.reject(fmt::format("there are {} but {}; give a weight for every expert, or none",
                           counted(std::ssize(experts), "expert column"),
                           counted(std::ssize(weights), "weight column")));
  }
  std::vector<RoutingFile> files;
  while (csv.next()) {
    RoutingFile* file = fileOfRow(sorter, files);
    if (file == nullptr) continue;
    file->topk = static_cast<int>(experts.size());
    for (std::size_t slot = 0; slot < experts.size(); ++slot) {
      file->ids.push_back(readExpert(csv, experts[slot], -1, *file));
      if (weights.empty()) continue;
      file->weights.push_back(file->ids.back() < 0 ? 0 : static_cast<float>(csv.real(weights[slot], 0, kMaxWeight)));
    }
  }
  return files;
}

std::vector<RoutingFile> readLoads(CsvReader& csv, RowSorter& sorter) {
  const std::size_t experts = csv.find("expert").value();
  const std::size_t counts = csv.find("count").value();
  std::vector<RoutingFile> files;
  std::vector<std::vector<bool>> namedIn;
  while (csv.next()) {
    // A spreadsheet's total would pass for one very busy expert.
    if (const std::string label = folded(csv.cell(0));
        label.ends_with("total") || label == "totals" || label == "sum") {
      csv.reject("this row looks like a total of the others; remove it");
    }
    RoutingFile* file = fileOfRow(sorter, files);
    if (file == nullptr) continue;
    const int expert = readExpert(csv, experts, 0, *file);
    if (std::ssize(files) * (expert + 1) > kMaxExpertsOfLayers) {
      csv.reject(fmt::format("the layers have more than {} experts in all; split the file, or give --layer",
                             kMaxExpertsOfLayers));
    }
    file->loads.resize(file->highestExpert + 1);
    file->loads[expert] += static_cast<double>(csv.integer(counts, 0, kMaxCount));
    namedIn.resize(files.size());
    std::vector<bool>& named = namedIn[file - files.data()];
    named.resize(file->loads.size());
    if (named[expert]) file->repeatsExperts = true;
    named[expert] = true;
  }
  return files;
}

std::vector<RoutingFile> readParts(const std::string& path, std::string text, const RowChoice& choice, bool byLayer) {
  const auto isTrace = [](const CsvReader& csv) { return countNumbered(csv, "expert") > 0; };
  const auto isHeader = [&](const CsvReader& csv) { return isTrace(csv) || (csv.find("expert") && csv.find("count")); };
  CsvReader csv(path, std::move(text), isHeader,
                "the columns expert_0, expert_1, ... (a trace) or expert and count (loads)");
  RowSorter sorter(csv, choice, byLayer);
  std::vector<RoutingFile> files = isTrace(csv) ? readTrace(csv, sorter) : readLoads(csv, sorter);
  if (files.empty()) sorter.rejectEmpty(path);
  return files;
}

template <typename T>
std::uint64_t checksum(const std::vector<T>& values, std::uint64_t seed) {
  return XXH3_64bits_withSeed(values.data(), values.size() * sizeof(T), seed);
}

}  // namespace

std::string RoutingFile::describe() const {
  const auto sum = static_cast<std::uint32_t>(checksum(ids, checksum(weights, checksum(loads, 0))));
  return isTrace() ? fmt::format("trace of {}, checksum {:08x}", counted(rows, "token"), sum)
                   : fmt::format("loads of {}, checksum {:08x}", counted(std::ssize(loads), "expert"), sum);
}

RoutingFile readRoutingFile(const std::string& path, const RowChoice& choice) {
  return std::move(readParts(path, readTextFile(path, CsvReader::kMaxBytes), choice, /*byLayer=*/false).front());
}

std::vector<RoutingFile> parseRoutingLayers(const std::string& path, std::string text, const RowChoice& choice) {
  return readParts(path, std::move(text), choice, /*byLayer=*/true);
}

}  // namespace crossdock::tools
