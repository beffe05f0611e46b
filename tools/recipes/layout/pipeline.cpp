#include "recipes/layout/resolve.hpp"

#include <algorithm>
#include <charconv>
#include <string>

#include "common/input/environment.hpp"

namespace crossdock::tools {
namespace {

constexpr std::string_view kWanted =
    "stages of E, t, m and L between bars, where x*3 and (xy)*3 repeat, up to 65536 characters in all";

/// With every repetition written out.
std::string expanded(const Node& layout) {
  std::string text = layout.text();
  std::erase_if(text, [](char c) { return c == ',' || c == ' ' || c == '\\' || c == '"' || c == '\''; });
  std::string result;
  for (std::string_view rest = text; !rest.empty();) {
    const bool grouped = rest.starts_with('(');
    const std::size_t close = rest.find(grouped ? ')' : rest.front());
    if (close == std::string_view::npos) layout.rejectWanting(kWanted);
    const std::string_view unit = grouped ? rest.substr(1, close - 1) : rest.substr(0, 1);
    rest.remove_prefix(close + 1);

    std::size_t times = 1;
    if (rest.starts_with('*')) {
      const auto [end, failure] = std::from_chars(rest.data() + 1, rest.data() + rest.size(), times);
      if (failure != std::errc() || times > kMaxPipelineLayoutLength) layout.rejectWanting(kWanted);
      rest.remove_prefix(static_cast<std::size_t>(end - rest.data()));
    }
    const bool nested = grouped && unit.find('*') != std::string_view::npos;
    const std::string once =
        nested ? expanded({Node::Kind::kString, std::string(unit), layout.place()}) : std::string(unit);
    if (once.empty() || once.find_first_not_of("EtmL|") != std::string::npos ||
        result.size() + once.size() * times > kMaxPipelineLayoutLength) {
      layout.rejectWanting(kWanted);
    }
    for (; times > 0; --times) result += once;
  }
  if (result.empty()) layout.rejectWanting(kWanted);
  return result;
}

}  // namespace

std::vector<int> layersByStage(const Node& layout) {
  std::vector<int> layers;
  if (layout.isScalar()) {
    for (const std::string& stage : splitList(expanded(layout), '|')) {
      layers.push_back(static_cast<int>(std::ranges::count(stage, 't')));
    }
    return layers;
  }
  for (const Node& stage : layout.items()) {
    const auto isDecoder = [](const Node& layer) { return layer.scalar() == "decoder"; };
    layers.push_back(static_cast<int>(std::ranges::count_if(stage.items(), isDecoder)));
  }
  if (layers.empty()) layout.rejectWanting("at least one stage");
  return layers;
}

}  // namespace crossdock::tools
