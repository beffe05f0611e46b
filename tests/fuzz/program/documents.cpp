// Text files, tables, trees and logs.

#include <algorithm>
#include <cmath>

#include "common/document/document.hpp"
#include "common/input/csv.hpp"
#include "common/input/text_file.hpp"
#include "common/model/model.hpp"
#include "fuzz/target.hpp"
#include "inspect/compare/compare.hpp"
#include "measure/workload/routing_file.hpp"

namespace crossdock::fuzz {
namespace {

using namespace tools;
using namespace std::string_literals;

void readAnyText(std::string_view input) {
  const std::string text = readTextFile(scratchFile("text", input), 1 << 16);
  check(!text.empty() && text.find_first_of("\r\0"s) == std::string::npos, "text has only line feeds, and no zeros");
}

void readCsv(std::string_view input) {
  CsvReader table(
      scratchFile("table.csv", input), [](const CsvReader& header) { return header.find("a") && header.find("b"); },
      "a and b");
  for (std::int64_t line = 0; table.next(); line = table.line()) {
    check(table.line() > line, "lines ascend");
    for (std::size_t column = 0; column < table.columns().size(); ++column) static_cast<void>(table.cell(column));
    check(std::abs(table.integer(table.find("a").value(), -9, 9)) <= 9, "a whole number keeps its bounds");
    check(std::abs(table.real(table.find("b").value(), -9, 9)) <= 9, "a number keeps its bounds");
  }
}

void readRouting(std::string_view input) {
  const RoutingFile file = readRoutingFile(scratchFile("routing.csv", input));
  check(file.rows > 0 && file.highestExpert < kMaxExperts && !file.describe().empty(),
        "there are rows of real experts");
  check(std::ssize(file.ids) == file.rows * file.topk, "each token has all its slots");
  check(file.weights.empty() || file.weights.size() == file.ids.size(), "each slot has a weight, or none has");
  for (const std::int32_t id : file.ids) check(id >= -1 && id <= file.highestExpert, "an id is in range");
  for (const float weight : file.weights) check(std::isfinite(weight), "a weight is finite");
  for (const double load : file.loads) check(std::isfinite(load) && load >= 0, "a load is a count");
}

void readConfig(std::string_view input) {
  const Model model = readModelConfig(scratchFile("config.json", input));
  check(model.hidden > 0 && model.topk > 0 && model.rule.groups > 0 && model.rule.fits(model.experts, model.topk),
        "a model can be routed");
}

/// What was read can be written in both forms, and reads back as the same.
void checkWriters(const Node& tree) {
  const std::string json = writeJson(tree);
  // Replacing bad bytes may make two keys the same.
  if (json.find("\ufffd") != std::string::npos || json.size() > kMaxYamlBytes / 4) return;
  const auto reread = [](const auto& parse, const std::string& text) {
    return writeJson(mustAccept([&] { return parse(text, Place::of("the copy")); }));
  };
  check(reread(parseJson, json) == json, "a tree survives being written as JSON");
  check(reread(parseYaml, writeYaml(tree)) == json, "a tree survives being written as YAML");
}

Inputs logSeeds() {
  return {R"({"step": 1, "rank": 0, "loss": 2.302585092994046, "grad": {"norm": [0.12, NaN]}, "step_time": 0.5}
{"step": 2, "loss": "0x1p-1", "done": true}
)",
          "step,loss,grad.norm\n1,2.302585092994046,-inf\n2,1.5E-03,18446744073709551616\n",
          R"(using world size: 8 | data-parallel size: 8
 [2026-01-02 03:04:05] iteration 1/ 50 | elapsed time per iteration (ms): 900.1 | lm loss: 1.203000E+01 |
 validation loss at iteration 2 on test set | lm loss value: 1.180000E+01 |
)"};
}

void readAndCompare(std::string_view input) {
  KeyTable keys;
  const Log log = readLog(scratchFile("a.log", input), keys);
  check(compareLogs(log, log, keys).verdict() != ExitCode::kFail, "a log equals itself");
  for (const auto& [step, values] : log.steps()) {
    check(!step.describe().empty(), "a step can be named");
    for (const LoggedValue& value : values) {
      const std::string& first = values.front().text;
      check(sameValue(value.text, first) == sameValue(first, value.text), "sameness goes both ways");
    }
  }
}

}  // namespace

Targets documentTargets() {
  return {
      {"text",
       2000,
       readAnyText,
       {"\ufeffone\r\ntwo\rthree\x1a",
        "\xff\xfe"
        "a\0\r\0\n\0\x3d\xd8\x00\xde"s,
        "\xfe\xff\0a\0b"s}},
      {"csv",
       2000,
       readCsv,
       {"A title\n\na,b,c\n1,2.5,\"x, \"\"y\"\"\nz\"\n# note\na,b,c\n-3,1e0,\n", "a;b\r\n1;2,5\r\n", "b\ta\n1\t2\n"}},
      {"routing",
       2000,
       readRouting,
       {"token,expert_0,expert_1,weight_0,weight_1\n0,3,5,0.75,0.25\n1,7,-1,1,0\n",
        "layer;Expert;Count\n0;0;10\n0;5;2\n1;0;7\n"}},
      {"model_config",
       2000,
       readConfig,
       {R"({"model_type": "deepseek_v3", "hidden_size": 7168, "n_routed_experts": 256, "num_experts_per_tok": 8,
"n_group": 8, "topk_group": 4, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": true,
"routed_scaling_factor": 2.5, "num_hidden_layers": 61, "limit": Infinity})",
        R"({"text_config": {"hidden_size": "64", "num_local_experts": 8, "experts_per_token": 2} /* note */})"}},
      {"model_name",
       5000,
       [](std::string_view input) { refuseUnless(presetNamed(input).has_value()); },
       {"Qwen/Qwen3-30B-A3B-Base", "deepseek_v3"}},
      {"yaml",
       1000,
       [](std::string_view input) { checkWriters(parseYaml(input, Place::of("a.yaml"))); },
       {"base: &b {x: 1, y: [true, null, -2.5e3, \"0\"]}\nmore:\n  <<: *b\n  z: !tag 'it''s'\n",
        "---\n- a: |\n    two\n    lines\n- >\n  folded\n- \"\\u00e9\\t\"\n- [0x1F, .inf, ~, no, 020]\n"}},
      {"json",
       1500,
       [](std::string_view input) { checkWriters(parseJson(input, Place::of("a.json"))); },
       {R"({"a": [1, -2.5e3, true, null, "x\n\u00e9\ud83d\ude00"], "b": {"c": {}}})",
        "// note\n[NaN, -Infinity, /* more */ \"1\", [],]"}},
      {"log", 1500, readAndCompare, logSeeds()}};
}

}  // namespace crossdock::fuzz
