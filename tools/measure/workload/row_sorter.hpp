#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/input/csv.hpp"
#include "measure/workload/routing_file.hpp"

namespace crossdock::tools {

/// Sorts the rows of a routing file into parts, by their layer and domain. Every method throws kInvalidArgument.
class RowSorter {
 public:
  /// With `byLayer` each layer is a part of its own. Otherwise all chosen rows make one.
  RowSorter(const CsvReader& csv, const RowChoice& choice, bool byLayer);

  /// The part that the current row belongs to, or nothing if it is not chosen. Parts are numbered as they appear.
  [[nodiscard]] std::optional<std::size_t> partOfRow();
  [[nodiscard]] const std::optional<std::string>& layerOfPart(std::size_t part) const { return layerOfPart_[part]; }
  /// Says why there are no parts.
  [[noreturn]] void rejectEmpty(const std::string& path) const;

 private:
  struct Column {
    const char* name;
    std::optional<std::size_t> index{};
    std::optional<std::string> wanted{};
    std::vector<std::string> seen{};  ///< The first few labels.
    bool matched = false;
  };

  [[nodiscard]] std::optional<std::string> read(Column& column);

  const CsvReader& csv_;
  Column layer_{"layer"};
  Column domain_{"domain"};
  std::map<std::optional<std::string>, std::size_t> partOfLayer_;
  std::vector<std::optional<std::string>> layerOfPart_;
};

}  // namespace crossdock::tools
