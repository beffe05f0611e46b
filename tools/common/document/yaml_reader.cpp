#include <fmt/core.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/node/node.h>  // Or clang-tidy takes the declaration of YAML::Node for a misplaced one of ours.
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <map>
#include <sstream>

#include "common/document/document.hpp"
#include "common/input/text_file.hpp"
#include "common/text.hpp"

namespace crossdock::tools {
namespace {

using Kind = Node::Kind;

Kind kindOf(const std::string& tag, const std::string& text) {
  // yaml-cpp marks an unquoted scalar without a tag as "?".
  if (tag != "?" && !tag.ends_with(":int") && !tag.ends_with(":float") && !tag.ends_with(":bool")) return Kind::kString;
  for (const char* word : {"true", "True", "TRUE", "false", "False", "FALSE"}) {
    if (text == word) return Kind::kBoolean;
  }
  return parseReal(text) ? Kind::kNumber : Kind::kString;
}

/// Builds the tree from the parser's events, and so can stop at a limit before the memory is spent.
class TreeBuilder final : public YAML::EventHandler {
 public:
  explicit TreeBuilder(const Place& start) : last_(start), firstLine_(std::max(start.line, 1)) {}

  [[nodiscard]] Place placeOf(const YAML::Mark& mark) const { return {last_.source, firstLine_ + mark.line}; }
  [[nodiscard]] const Place& last() const { return last_; }
  [[nodiscard]] Node take() { return std::move(root_); }

  void OnDocumentStart(const YAML::Mark& mark) override {
    // A stray comma makes yaml-cpp report empty documents without end.
    if (++documents_ > kMaxDocumentDepth) placeOf(mark).reject("this is not YAML; look for a stray comma or bracket");
    anchors_.clear();
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { finish(begin(mark, Kind::kNull, ""), anchor); }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    finish(begin(mark, kindOf(tag, value), value), anchor);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    last_ = placeOf(mark);
    const auto target = anchors_.find(anchor);
    if (target == anchors_.end()) last_.reject("this alias is inside the value that it names, a cycle; remove it");
    charge(target->second, open_.size());
    finish(target->second, YAML::NullAnchor);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open_.push_back({begin(mark, Kind::kList, ""), anchor});
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open_.push_back({begin(mark, Kind::kMap, ""), anchor});
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Open {
    Node node;
    YAML::anchor_t anchor;
    std::optional<Node> key{};
    std::map<std::string, int> keyLines{};
    std::vector<Node> merged{};
  };

  Node begin(const YAML::Mark& mark, Kind kind, const std::string& text) {
    last_ = placeOf(mark);
    Node node(kind, text, last_);
    charge(node, open_.size());
    return node;
  }

  void charge(const Node& node, std::size_t depth) {
    if (depth > kMaxDocumentDepth) last_.reject(fmt::format("values nest deeper than {} levels", kMaxDocumentDepth));
    bytes_ += node.text().size() + node.key().size();
    if (++nodes_ > kMaxDocumentNodes || bytes_ > kMaxExpandedBytes) {
      last_.reject(fmt::format("with its aliases expanded, the document is over the limit of {} values or {}",
                               kMaxDocumentNodes, formatBytes(kMaxExpandedBytes)));
    }
    for (const Node& child : node.children()) charge(child, depth + 1);
  }

  void close() {
    Open done = std::move(open_.back());
    open_.pop_back();
    // A map's own keys win over merged ones, and earlier merged maps over later ones.
    for (Node& source : done.merged) {
      if (!source.isMap()) source.reject("\"<<\" merges maps only; give a map, an alias of one, or a list of them");
      for (Node& entry : source.children()) {
        std::string key = entry.key();
        if (done.keyLines.emplace(key, 0).second) done.node.add(std::move(entry), std::move(key));
      }
    }
    finish(std::move(done.node), done.anchor);
  }

  void finish(Node node, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) {
      charge(node, 0);
      anchors_[anchor] = node;
    }
    if (open_.empty()) {
      if (node.isNull()) return;
      if (!root_.isNull()) node.reject("a second document starts here; check the indentation, or split the file");
      root_ = std::move(node);
    } else if (Open& parent = open_.back(); parent.node.isList()) {
      parent.node.add(std::move(node));
    } else if (parent.key) {
      addEntry(parent, *std::exchange(parent.key, std::nullopt), std::move(node));
    } else {
      parent.key = std::move(node);
    }
  }

  static void addEntry(Open& map, const Node& key, Node value) {
    if (key.isList() || key.isMap()) key.reject("a key is a list or a map; put text with brackets or braces in quotes");
    if (key.text() == "<<") {
      if (!value.isList()) return map.merged.push_back(std::move(value));
      for (Node& item : value.children()) map.merged.push_back(std::move(item));
      return;
    }
    const std::string name = key.isNull() ? "null" : key.text();
    if (const auto [first, fresh] = map.keyLines.emplace(name, key.place().line); !fresh) {
      key.reject(fmt::format("{} was already given on line {}; keep one", inQuotes(name), first->second));
    }
    value.setPlace(key.place());
    map.node.add(std::move(value), name);
  }

  Place last_;
  int firstLine_;
  int documents_ = 0;
  std::size_t nodes_ = 0;
  std::size_t bytes_ = 0;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, Node> anchors_;
  Node root_;
};

/// The parser stumbles on what editors and web pages leave in text, but does not name it, and may stumble a line late.
void rejectPasteMarks(std::string_view text, const Place& start, int failedLine) {
  for (int line = 0; line <= failedLine && !text.empty(); ++line) {
    const std::string_view row = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(row.size() + 1, text.size()));
    if (line + 1 < failedLine) continue;
    const Place place{start.source, std::max(start.line, 1) + line};
    if (row.starts_with("```")) place.reject("this is Markdown's fence, not YAML; remove it");
    if (row.find('\t') < row.find_first_not_of(" \t")) place.reject("a tab indents this line; use spaces");
    if (row.find("\u00a0") != std::string_view::npos) place.reject("this line has a no-break space; use a plain one");
  }
}

}  // namespace

Node parseYaml(std::string_view text, const Place& start) {
  // yaml-cpp overlooks an unclosed quote if the text ends in a line break, so it gets a comment to end on.
  std::istringstream stream(fmt::format("{}{}#", text, text.ends_with('\n') ? "" : "\n"));
  TreeBuilder builder(start);
  try {
    YAML::Parser parser(stream);
    while (parser.HandleNextDocument(builder)) {
    }
  } catch (const YAML::Exception& error) {
    if (error.msg == YAML::ErrorMsg::EOF_IN_SCALAR) builder.last().reject("a quote here or below is never closed");
    const bool pastEnd = error.mark.is_null() || static_cast<std::size_t>(error.mark.pos) >= text.size();
    rejectPasteMarks(text, start, error.mark.line);
    (pastEnd ? builder.last() : builder.placeOf(error.mark)).reject("this is not YAML: " + error.msg.substr(0, 200));
  }
  Node root = builder.take();
  if (root.isNull()) root.setPlace(start);
  return root;
}

Node readYaml(const std::string& path) { return parseYaml(readTextFile(path, kMaxYamlBytes), Place::of(path)); }

}  // namespace crossdock::tools
