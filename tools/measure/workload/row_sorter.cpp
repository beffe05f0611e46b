#include "measure/workload/row_sorter.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "common/model/labels.hpp"
#include "common/text.hpp"

namespace crossdock::tools {

RowSorter::RowSorter(const CsvReader& csv, const RowChoice& choice, bool byLayer) : csv_(csv) {
  if (byLayer || choice.layer) {
    for (const char* name : {"layer", "layer_id", "layer_idx", "layer_index"}) {
      if (!layer_.index) layer_.index = csv.find(name);
    }
  }
  if (layer_.index && choice.layer) layer_.wanted = labelOf(*choice.layer);
  if (!choice.domain) return;
  domain_.index = csv.find("domain");
  if (!domain_.index) csv.reject("there is no column called domain; add it, or leave out --domain");
  domain_.wanted = labelOf(*choice.domain);
}

std::optional<std::size_t> RowSorter::partOfRow() {
  const std::optional<std::string> layer = read(layer_);
  if (read(domain_) != domain_.wanted || (layer_.wanted && layer != layer_.wanted)) return std::nullopt;
  const auto [entry, fresh] = partOfLayer_.try_emplace(layer, layerOfPart_.size());
  if (fresh) layerOfPart_.push_back(layer);
  if (layerOfPart_.size() > kMaxLayers) {
    csv_.reject(fmt::format("there are more than {} layers; split the file, or give --layer", kMaxLayers));
  }
  return entry->second;
}

std::optional<std::string> RowSorter::read(Column& column) {
  constexpr std::size_t kMostRemembered = 16;
  if (!column.index) return std::nullopt;
  std::string label = labelOf(csv_.cell(*column.index));
  // Spreadsheets leave the cells of a merged block empty, and dropping those rows would go unnoticed.
  if (label.empty()) csv_.reject(fmt::format("the {} is missing; give it in every row", column.name));
  column.matched = column.matched || label == column.wanted;
  if (column.seen.size() < kMostRemembered && std::count(column.seen.begin(), column.seen.end(), label) == 0) {
    column.seen.push_back(label);
  }
  return label;
}

void RowSorter::rejectEmpty(const std::string& path) const {
  for (const Column* column : {&layer_, &domain_}) {
    if (!column->wanted || column->matched || column->seen.empty()) continue;
    rejectInput(fmt::format("{0} has no {1} {2}; give --{1} one of {3}", path, column->name, inQuotes(*column->wanted),
                            listLabels(column->seen)));
  }
  if (layer_.matched) rejectInput(fmt::format("{} has no row of both that layer and that domain; pick others", path));
  rejectInput(fmt::format("{} has a header but no rows", path));
}

}  // namespace crossdock::tools
