#include "inspect/compare/compare.hpp"

#include <fmt/core.h>

#include <bit>
#include <cmath>

#include "mutation.hpp"
#include "program.hpp"

namespace crossdock::tools {
namespace {

using Pairs = std::vector<std::pair<std::string, std::string>>;

Comparison compareTexts(const std::string& a, const std::string& b, const KeyChoice& choice = {}) {
  KeyTable keys;
  const Log first = readLog(TempFile(a).path(), keys);
  const Log second = readLog(TempFile(b).path(), keys);
  return compareLogs(first, second, keys, choice);
}

Ended runOn(const std::string& a, const std::string& b, const std::string& flags = "") {
  return run("compare " + TempFile(a).path() + " " + TempFile(b).path() + " " + flags);
}

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

const std::string kJson = R"({"step": 1, "loss": 2.302585092994046, "grad": {"norm": 0.123456789012}, "step_time": 0.5}
{"step": 2, "loss": 1.791759469228055, "grad": {"norm": 0.234567890123}, "step_time": 0.7}
)";
const std::string kCsv =
    "step,loss,grad.norm,step_time\n1,2.302585092994046,0.123456789012,9\n2,1.791759469228055,0.234567890123,8\n";
const std::string kMegatron = R"(using world size: 8 | data-parallel size: 8
{'train_iters': 50}
 [2026-01-02 03:04:05] iteration        1/      50 | consumed samples:  256 | elapsed time per iteration (ms): 900.1 | throughput per GPU (TFLOP/s/GPU): 51.2 | learning rate: 1.500000E-05 | lm loss: 1.203000E+01 | grad norm: 0.811 | number of nan iterations:   0 |
[Rank 0] (after 1 iterations) memory (MB) | allocated: 1.5 | max allocated: 2.5
 [2026-01-02 03:04:06] iteration        2/      50 | consumed samples:  512 | elapsed time per iteration (ms): 900.1 | throughput per GPU (TFLOP/s/GPU): 51.2 | learning rate: 3.000000E-05 | lm loss: 1.191000E+01 | grad norm: 0.567 | number of nan iterations:   0 |
 validation loss at iteration 2 on test set | lm loss value: 1.180000E+01 | lm loss PPL: 1.332524E+05 |
)";

TEST(CompareLogs, ReadsMegatronsGoldenValuesAndNemoRlsMetrics) {
  const std::string lines = "{\"step\": 1, \"lm loss\": 10.5}\n{\"step\": 6, \"lm loss\": 9.25}\n";
  for (const char* golden :
       {"{\n  \"lm loss\": {\"values\": {\"1\": 10.5, \"6\": 9.25}}\n}",
        "{\n  \"lm loss\": {\n    \"1\": 10.5,\n    \"6\": 9.25\n  }\n}", R"({"lm loss":{"1":10.5,"6":9.25}})",
        R"({"lm loss": {"start_step": 1, "end_step": 9, "step_interval": 5, "values": [10.5, 9.25]}})"}) {
    EXPECT_EQ(runOn(golden, lines).exit, 0) << golden;
    EXPECT_EQ(runOn(golden, replaced(lines, "9.25", "9.5")).exit, 1) << golden;
  }
  const std::string nested = R"({"a": {"values": [1]}, "step": 1, "loss": 2})";
  EXPECT_EQ(runOn(nested, nested).exit, 0);
}

TEST(CompareValues, GoByBitsAndNotBySpelling) {
  const Pairs same{{"0.5", "5E-01"},
                   {"0.5", "0x1p-1"},
                   {"3", "3.0"},
                   {"0.1", "0.10000000000000001"},
                   {"NaN", "nan"},
                   {"-inf", "-Infinity"},
                   {"-0.0", "-0"},
                   {"+1", "1"},
                   {"True", "true"},
                   {"5e-324", "0x1p-1074"},
                   {"18446744073709551616", "0x1p64"}};
  const Pairs different{{"0.0", "-0.0"},
                        {"0", "-0.0"},
                        {"0.1", "0.10000000000000002"},
                        {"nan", "-nan"},
                        {"nan", "inf"},
                        {"nan", "0"},
                        {"inf", "1e999"},
                        {"1e999", "2e999"},
                        {"1e-999", "0"},
                        {"3", "3.25"},
                        {"9007199254740993", "9007199254740992"},
                        {"9007199254740993", "9007199254740992.0"},
                        {"123456789012345678901234567890", "123456789012345678901234567891"},
                        {"007", "7"},
                        {"0x20000000000001", "0x20000000000000"},
                        {"nan(1)", "nan(2)"},
                        {"--1", "1"},
                        {"abc", "ABC"},
                        {"true", "1"}};
  for (const auto& [a, b] : same) EXPECT_TRUE(sameValue(a, b) && sameValue(b, a)) << a << " " << b;
  for (const auto& [a, b] : different) EXPECT_FALSE(sameValue(a, b) || sameValue(b, a)) << a << " " << b;

  Random random(6, Stream::kRows);
  for (int round = 0; round < 2000; ++round) {
    const std::uint64_t bits = random.next();
    const auto value = std::bit_cast<double>(bits);
    if (!std::isfinite(value)) continue;
    const std::string decimal = fmt::format("{:.17e}", value);
    EXPECT_TRUE(sameValue(decimal, fmt::format("{:a}", value))) << decimal;
    EXPECT_FALSE(sameValue(decimal, fmt::format("{:.17e}", std::bit_cast<double>(bits ^ 1)))) << decimal;
  }
}

TEST(CompareKeys, OnlyMeasurementsAreLeftOut) {
  for (const char* key :
       {"time", "_timestamp", "Wall time", "stepTime", "step_ms", "tokens/s", "tokens_per_second_per_gpu",
        "mem-allocated-bytes", "peak_memory_gib", "timing/compute_loss", "perf/TFLOPs", "elapsed",
        "max_allocated_bytes", "max_reserved", "eta", "loss_time", "timer_loss", "reward_compute_time"}) {
    EXPECT_TRUE(isMeasurement(key)) << key;
  }
  for (const char* key : {"loss", "memory_loss", "timesteps", "sentiment", "update_norm", "ms_ssim", "loss_s",
                          "members", "tokens_per_step", "consumed samples", "loss scale", "", "loss_mb", "kl_s",
                          "wall_loss_mean", "time_weighted_loss"}) {
    EXPECT_FALSE(isMeasurement(key)) << key;
  }
}

TEST(Compare, CountsMatchesAndListsWhatItLeftOut) {
  const Ended ended = runOn(kJson, replaced(kJson, "0.7", "0.9"));
  EXPECT_EQ(ended.exit, 0);
  EXPECT_EQ(ended.out, "4 of 4 values match, in 2 steps\nLeft out: \"step_time\"\nPASS\n");
  EXPECT_EQ(runOn(kJson, kCsv, "--keep step_*").exit, 1);
  EXPECT_EQ(runOn(kJson, replaced(kCsv, "0.1", "0.3"), "--ignore none --ignore grad.*").exit, 0);
  EXPECT_EQ(runOn(kJson, kCsv, "--ignore *").exit, 2);
  EXPECT_EQ(runOn("tick,x\n1,5\n", "x,tick\n5,1\n", "--step tick").exit, 0);
}

TEST(Compare, ReportsTheFirstDifferenceByStep) {
  const Ended ended =
      runOn(kJson, "step,loss,grad.norm\n2,1.8,0.234567890123\n1,2.302585092994046,0.123456789013\n", "--json");
  EXPECT_EQ(ended.exit, 1);
  const Variables expected{{"/matching", "2"},
                           {"/differing", "2"},
                           {"/first_difference/step", "1"},
                           {"/first_difference/key", "grad.norm"},
                           {"/first_difference/a/value", "0.123456789012"},
                           {"/first_difference/b/line", "3"},
                           {"/ignored_keys", "[\"step_time\"]"}};
  for (const auto& [pointer, value] : expected) EXPECT_EQ(ended.at(pointer), value);
  EXPECT_FALSE(contains(runOn(R"({"cfg": {"api_key": "hunter2"}})", R"({"cfg": {"api_key": "x"}})").out, "hunter2"));
}

TEST(Compare, FailsOnAMissingStepKeyOrRepeat) {
  const Pairs cases{{kCsv + "3,,,1\n", "The first: step 3\n"},
                    {replaced(kCsv, "0.234567890123", ""), "The first: step 2, \"grad.norm\"\n"},
                    {kCsv + "2,1.791759469228055\n", "The first: step 2, \"loss\"\n"},
                    {kJson + "{\"final\": 1}\n", "The first: record 1 without a step\n"}};
  for (const auto& [other, message] : cases) {
    for (const Ended& ended : {runOn(kJson, other), runOn(other, kJson)}) {
      EXPECT_EQ(ended.exit, 1);
      EXPECT_TRUE(contains(ended.out, message));
    }
  }
}

TEST(Compare, ReadsMegatronsLogAndSaysThatItHasOnlyPrintedDigits) {
  const std::string other = replaced(replaced(kMegatron, "900.1", "7.5"), "\n ", "\r\n[default7]:\x1b[0m ");
  const Ended ended = runOn(kMegatron, other);
  EXPECT_EQ(ended.exit, 0);
  EXPECT_TRUE(contains(ended.out, "12 of 12 values match, in 2 steps"));
  EXPECT_TRUE(contains(ended.out, "Only printed digits could be compared for \"learning rate\", \"lm loss\""));
  EXPECT_TRUE(contains(runOn(kMegatron, replaced(other, "1.180000", "1.180001")).out,
                       "First difference: step 2, \"validation on test set: lm loss value\""));
}

TEST(Compare, SaysWhenNumbersWereRoundedOrAreNotFinite) {
  const auto rounded = [](const std::string& log) { return compareTexts(log, log).roundedKeys; };
  using Keys = std::vector<std::string>;
  EXPECT_EQ(rounded("step,loss,n\n1,2.3026,5\n"), Keys{"loss"});
  EXPECT_EQ(rounded("step,loss,lr\n1,0x1.8p+1,0.001\n2,2.5,0.001\n"), Keys{});
  EXPECT_EQ(rounded("step,loss,lr\n1,2.3026,0.00123456789\n2,2.2011,0.001\n"), Keys{"loss"});
  EXPECT_TRUE(
      contains(runOn("{\"step\": 1, \"loss\": NaN}", "step,loss\n1,nan\n").out, "NaN or infinite in both logs: 1"));
}

TEST(Compare, ReadsFilesAsPeopleSaveThem) {
  const std::vector<std::string> variants{
      "\ufeff" + replaced(kJson, "\n", "\r\n\r\n"),
      "Run of Monday\n" + kJson + "# done\n",
      "[\n" + replaced(kJson, "\n", ",\n") + "]",
      replaced(kJson, "\"step\": 2", "\"note\": null, \"Step\": 2.0"),
      "Loss by step\n\n" + replaced(replaced(replaced(kCsv, ",", ";"), ".", ","), "step;loss;grad,", "Step;LOSS;grad."),
      replaced(replaced(kCsv, ",", "\t"), "step\t", "\"global_step\"\t"),
      "step,tag,value\n1,loss,2.302585092994046\n2,loss,1.791759469228055\n1,grad.norm,0.123456789012\n" +
          std::string("2,grad.norm,0.234567890123\n1,step_time,4\n")};
  for (const std::string& variant : variants) {
    const Comparison result = compareTexts(kJson, variant);
    EXPECT_EQ(result.verdict(), ExitCode::kPass) << variant;
    EXPECT_EQ(result.matching, 4) << variant;
  }
  EXPECT_EQ(compareTexts("step,rank,x\n1,0,5\n1,1,6\n", "step,rank,x\n1,1,6\n1,0,5\n").verdict(), ExitCode::kPass);
}

TEST(Compare, RefusesABrokenLogWithLineAndCause) {
  std::string manyKeys = "{\"x\": [0";
  for (std::size_t i = 0; i < KeyTable::kMaxKeys; ++i) manyKeys += ",0";
  const Pairs cases{{kJson + "{\"step\": 3, \"lo", "line 3: this is not JSON"},
                    {kJson + "Traceback\n", "line 3: this is not JSON"},
                    {kJson + "[1]\n", "line 3: a record is not a JSON object"},
                    {"{\"step\": 1, \"x\": " + std::string(100'000, '['), "line 1: values nest deeper"},
                    {"{\"" + std::string(2000, 'k') + "\": 1}", "line 1: a key is longer"},
                    {manyKeys + "]}", "different keys"},
                    {kCsv + "Total,4,5,6\n", "line 4: \"step\" is \"Total\""},
                    {kCsv + "3,1,5,0,2,7\n", "line 4: there are 6 values"},
                    {replaced(kMegatron, "grad norm: 0.567", "grad"), "line 5: field 6 is not"},
                    {"some words\n", "has no header"},
                    {"\n", "is empty"}};
  for (const auto& [text, message] : cases) {
    const Ended ended = runOn(kJson, text);
    EXPECT_EQ(ended.exit, 64) << message;
    EXPECT_TRUE(contains(ended.err, message));
  }
  EXPECT_EQ(run("compare only-one").exit, 64);
  EXPECT_TRUE(contains(runOn(kJson, kCsv, "--step tick").err, "neither log has such a key"));
}

TEST(Compare, AMutatedLogIsRefusedOrEqualsItselfAndComparesAlikeBothWays) {
  Random random(6, Stream::kRows);
  for (const std::string& log : {kJson, kCsv, kMegatron}) {
    int failed = 0;
    for (int round = 0; round < 80; ++round) {
      const std::string mutant = mutated(log, random);
      const std::string error = errorOf([&] {
        EXPECT_NE(compareTexts(mutant, mutant).verdict(), ExitCode::kFail) << mutant;
        const Comparison forth = compareTexts(log, mutant);
        const Comparison back = compareTexts(mutant, log);
        EXPECT_EQ(forth.differing, back.differing) << mutant;
        EXPECT_EQ(forth.missingSteps, back.missingSteps) << mutant;
        failed += int{forth.verdict() == ExitCode::kFail};
      });
      EXPECT_TRUE(error.empty() || error.starts_with(::testing::TempDir())) << error;
    }
    EXPECT_GT(failed, 0);
  }
}

TEST(Compare, NoRecordIsTakenForATitle) {
  const std::string changed = replaced(kJson, "2.30", "2.31");
  for (const std::string label : {"[rank0] ", "[default0]:", "[1,0]<stdout>: ", " 0: "}) {
    EXPECT_EQ(runOn(label + kJson, label + changed).exit, 1) << label;
    EXPECT_EQ(runOn(replaced(kJson, "{\"step", label + "{\"step"), kJson).exit, 0) << label;
  }
  for (const std::string& damaged : {kJson.substr(4), "INFO " + kJson}) {
    const Ended ended = runOn(damaged, damaged);
    EXPECT_EQ(ended.exit, 64);
    EXPECT_TRUE(contains(ended.err, "line 1: this looks like a record"));
  }
}

}  // namespace
}  // namespace crossdock::tools
