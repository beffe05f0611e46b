#include <sys/resource.h>

#include <csignal>
#include <filesystem>

#include "common/document/atomic_file.hpp"
#include "common/document/document.hpp"

#include "support.hpp"

namespace crossdock::tools {
namespace {

namespace fs = std::filesystem;

Node yaml(const std::string& text) { return parseYaml(text, Place::of("f")); }
Node json(const std::string& text) { return parseJson(text, Place::of("f")); }

std::string compact(const Node& node) {
  std::string text = writeJson(node);
  std::erase_if(text, [](char c) { return c == ' ' || c == '\n'; });
  return text;
}

/// Each level holds ten aliases of the one before.
std::string aliasBomb() {
  std::string text = "l0: &l0 x\n";
  for (int level = 1; level < 12; ++level) {
    text += "l" + std::to_string(level) + ": &l" + std::to_string(level) + " [";
    for (int copy = 0; copy < 10; ++copy) text += "*l" + std::to_string(level - 1) + ",";
    text += "]\n";
  }
  return text;
}

TEST(Yaml, ReadsWhatPeopleWrite) {
  for (const auto& [text, expected] : Cases{
           {"a: 1\nb: '1'\nc: 1.50\nd: True\ne: ~\nf:\ng: 010",
            R"({"a":1,"b":"1","c":1.50,"d":true,"e":null,"f":null,"g":"010"})"},
           {"---\na: &x [1, 2]\nb: *x\n...\n---\n", R"({"a":[1,2],"b":[1,2]})"},
           {"a: &a {x: 1, y: 2}\nb: &b {y: 3, z: 4}\nc: {<<: [*a, *b], x: 9}",
            R"({"a":{"x":1,"y":2},"b":{"y":3,"z":4},"c":{"x":9,"y":2,"z":4}})"},
           {"a: !!python/object/apply:os.system [ls]\nb: !!str 1\nc: !!python/name:torch.bfloat16 ''",
            R"({"a":["ls"],"b":"1","c":""})"},
           {"a: |\n  x\n  y\nb: >-\n  x\n", R"({"a":"x\ny\n","b":"x"})"},
           {"# nothing", "null"},
       }) {
    EXPECT_EQ(compact(yaml(text)), expected) << text;
  }
}

TEST(Yaml, ValuesKnowTheirLines) {
  const Node root = yaml("# title\na:\n  b:\n    - x\n    - y\n");
  EXPECT_EQ(root.findPath("a.b")->place().describe(), "f, line 3");
  EXPECT_EQ(errorOf([&] { std::ignore = root.findPath("a.b")->items()[1].integer(1, 9); }),
            "f, line 5: the value is \"y\"; give a whole number from 1 to 9");
}

TEST(Yaml, EveryEncodingAndLineEndReadsAlike) {
  const std::string crlf = "a: 1\r\nb: [x]\r\n";
  std::string utf16 = "\xff\xfe";
  for (const char c : crlf) utf16 += {c, '\0'};
  for (const std::string& bytes : {crlf, "\ufeff" + crlf, utf16, std::string("a: 1\rb: [x]")}) {
    EXPECT_EQ(compact(readYaml(TempFile(bytes).path())), R"({"a":1,"b":["x"]})");
  }
}

TEST(Yaml, BadInputNamesTheLineAndTheCause) {
  for (const auto& bad : Cases{
           {"a: 1\nb: 2\na: 3", "f, line 3: \"a\" was already given on line 1"},
           {"a: 1\nb: \"open\nc: 2\n", "f, line 2: a quote here or below is never closed"},
           {"a: [1, 2\nb: 3\n", "this is not YAML"},
           {"a:\n\tb: 1\n", "line 2: a tab indents this line"},
           {"a:\u00a01\nb: 2\n", "line 1: this line has a no-break space"},
           {"```yaml\na: 1\n```\n", "line 1: this is Markdown's fence"},
           {"a: &x [*x]", "line 1: this alias is inside the value that it names"},
           {"a: 1\nb: *nowhere", "line 2: this is not YAML"},
           {"a: {<<: 3}", "merges maps only"},
           {"[a]: 1", "a key is a list or a map"},
           {"a: 1\n---\nb: 2", "line 3: a second document"},
           {",", "this is not YAML"},
           {std::string(5000, '['), "deeper than 64"},
           {aliasBomb(), "with its aliases expanded"},
       }) {
    EXPECT_TRUE(contains(errorOf([&] { yaml(bad.first); }), bad.second));
  }
  const TempFile large(std::string(kMaxYamlBytes + 1, '#'));
  EXPECT_TRUE(contains(errorOf([&] { std::ignore = readYaml(large.path()); }), "over the limit of 1.0 MiB"));
}

TEST(Json, KeepsDigitsAndTakesWhatPythonWrites) {
  const Node root = json(
      "{\"a\": 0.10000000000000000555, // why\n /* c */ \"b\": [NaN, -Infinity, -0, 1e999,],\n"
      "\"c\": \"\\ud83d\\ude00\\u00e9\\n\\/\"}");
  EXPECT_EQ(compact(root),
            "{\"a\":0.10000000000000000555,\"b\":[\"NaN\",\"-Infinity\",-0,1e999],\"c\":\"\U0001f600\u00e9\\n/\"}");
  EXPECT_EQ(root.find("b")->items()[0].kind(), Node::Kind::kNumber);
  EXPECT_EQ(root.find("c")->place().line, 3);
  EXPECT_EQ(parseJson("1", Place::of("log", 7)).place().describe(), "log, line 7");
}

TEST(Json, BadInputNamesTheLineAndTheCause) {
  for (const auto& bad : Cases{
           {"{\n\"a\": }", "f, line 2: this is not JSON: expected a value"},
           {"{\"a\": 1,\n\"a\": 2}", "line 2: \"a\" was already given on line 1"},
           {"{'a': 1}", "a name in double quotes"},
           {"[1 2]", "expected a comma"},
           {"[\"a", "a quote is never closed"},
           {"[\"\\u12\"]", "four hexadecimal digits"},
           {"{} {}", "expected the end"},
           {"", "found the end"},
           {std::string(100'000, '['), "deeper than 64"},
       }) {
    EXPECT_TRUE(contains(errorOf([&] { json(bad.first); }), bad.second));
  }
}

TEST(Writers, TextStaysText) {
  const std::vector<std::string> texts{"",
                                       " a ",
                                       "it's \"so\"",
                                       "$HOME ${x}",
                                       "a\nb\n",
                                       "a: b",
                                       "# c",
                                       "- x",
                                       "null",
                                       "No",
                                       "on",
                                       "~",
                                       "1",
                                       "1e3",
                                       "0x1f",
                                       "2026-01-02",
                                       "*a",
                                       "&a",
                                       "!!tag",
                                       "<<",
                                       "{a}",
                                       "[",
                                       ":4096:8",
                                       "a\\b",
                                       "\t\x01\x7f",
                                       "\u0085\u2028\ufeff",
                                       "\u00e9\U0001f600",
                                       "---",
                                       "a #b",
                                       "y"};
  Node root = Node::map();
  for (const std::string& text : texts) {
    // The key "<<" would merge, whoever quoted it.
    root.add(Node::map({{text == "<<" ? "k" : text, std::vector<Node>{text, Node::map({{"in", text}}), Node::list()}}}),
             "k" + std::to_string(root.children().size()));
  }
  EXPECT_EQ(writeJson(yaml(writeYaml(root))), writeJson(root));
  EXPECT_EQ(writeJson(json(writeJson(root))), writeJson(root));
  // The harness reads JSON with another library.
  const Ended printed{.out = writeJson(texts)};
  for (std::size_t at = 0; at < texts.size(); ++at) EXPECT_EQ(printed.at("/" + std::to_string(at)), texts[at]);
  EXPECT_EQ(writeJson("a\xff\xc3"), "\"a\\ufffd\\ufffd\"\n");
  EXPECT_EQ(writeYaml(Node::map({{"a", Node::map({{"b", std::vector{1, 2}}})}, {"c", 0.5}, {"d", true}, {"e", "x"}})),
            "a:\n  b:\n    - 1\n    - 2\nc: 0.5\nd: true\ne: x\n");
}

TEST(Documents, DamagedTextIsReadOrRefused) {
  expectSurvivesDamage(
      "a: &a {x: 1, y: [2, \"z\"]}\nb:\n  <<: *a\n  c: |\n    text\n  d:\n    - 'e'\n    - f: !t g\n",
      [](const std::string& text) { std::ignore = json(writeJson(yaml(text))); }, 1500);
  expectSurvivesDamage(R"({"alpha": [1.5e3, true, null, {"beta": "some text \u00e9\n and more"}], "gamma": -2})",
                       [](const std::string& text) {
                         const std::string once = writeJson(json(text));
                         EXPECT_EQ(writeJson(json(once)), once);
                       },
                       1500);
}

TEST(AtomicFile, KeepsLinksAndPermissions) {
  const TempFolder folder;
  const std::string file = folder.write("card", "old");
  fs::permissions(file, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink(file, folder.path() + "/link");
  writeFileAtomically(folder.path() + "/link", "new");
  EXPECT_EQ(readYaml(file).text(), "new");
  EXPECT_EQ(fs::status(file).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_TRUE(contains(errorOf([&] { writeFileAtomically(folder.path(), "x"); }), "not an ordinary file"));
  EXPECT_TRUE(contains(errorOf([&] { writeFileAtomically(folder.path() + "/no/card", "x"); }), "No such file"));
}

TEST(AtomicFile, AWriteThatFailsHalfwayLeavesTheOldFileAndNothingElse) {
  const TempFolder folder;
  const std::string file = folder.write("card", "old");
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  const rlimit tight{4, limit.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  const std::string error = errorOf([&] { writeFileAtomically(file, "much too long"); });
  setrlimit(RLIMIT_FSIZE, &limit);
  std::signal(SIGXFSZ, handler);
  EXPECT_TRUE(contains(error, "which is unchanged"));
  EXPECT_EQ(readYaml(file).text(), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

}  // namespace
}  // namespace crossdock::tools
