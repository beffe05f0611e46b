// --report and --baseline.

#include "measure/page/page.hpp"

#include <fmt/core.h>

#include <csignal>
#include <deque>
#include <filesystem>
#include <fstream>

#include "base/files.hpp"
#include "measure/page/charts.hpp"
#include "measure/probe/probe.hpp"
#include "program.hpp"

namespace crossdock::tools {
namespace {

/// Ranks take these tokens in turn. Rank 0 keeps one row of a token and sends one; rank 1 keeps both.
constexpr const char* kRouting = "expert_0,expert_1\n0,3\n2,3\n";
const std::string kQuickly = " --hidden 16 --iterations 8 --warmup 1";

std::string resultOf(const std::string& fields, int hidden = 16) {
  return fmt::format(R"({{"format_version": 1, {}, "shape": {{"ranks": 2, "tokens": 8, "hidden": {}, "experts": 128,
                        "topk": 8, "dtype": "bf16", "layout": "expert"}}}})",
                     fields, hidden);
}

class ReportPage : public ::testing::Test {
 protected:
  [[nodiscard]] std::string page() const {
    std::string text;
    getline(std::ifstream(path_), text, '\0');
    return text;
  }
  [[nodiscard]] ::testing::AssertionResult says(const std::string& verdict) const {
    return contains(page(), R"(id="verdict">)" + verdict + "<");
  }
  /// With no mpirun to be found, since that takes seconds.
  [[nodiscard]] Ended report(const std::string& arguments) const {
    return run(arguments + " --report " + path_, {{"PATH", folder_.path()}});
  }

  TempFolder folder_;
  std::string path_ = folder_.path() + "/page.html";
  std::string routing_ = " --tokens 5 --routing " + folder_.write("routing.csv", kRouting);
};

TEST_F(ReportPage, ShowsTheTrafficAndLoadsOfAKnownRouting) {
  for (const std::string& command :
       {"bench --json --ranks 2" + kQuickly, std::string("probe --json --nodes 1,1 --hidden 16")}) {
    const Ended ended = report(command + routing_);
    ASSERT_EQ(ended.exit, 0) << ended.err;
    EXPECT_TRUE(says("PASS"));
    const std::string text = page();
    const int views = command.starts_with("probe") ? 2 : 1;
    for (const char* part : {"rank 0 to rank 0: 5 rows, 160 B", "rank 0 to rank 1: 5 rows", "rank 1 to rank 1: 10 rows",
                             "expert 1, on rank 0: 0<", "expert 3, on rank 1: 10<", "<b>rank 1</b>1.50× the mean load",
                             "<h2>Time by phase", "<h2>Who waited for whom"}) {
      EXPECT_EQ(occurrences(text, part), views) << part;
    }
    EXPECT_FALSE(contains(text, "rank 1 to rank 0"));
    EXPECT_TRUE(contains(text, R"(<th>Memory floor</th><td class="track">)"));
    EXPECT_TRUE(contains(text, R"(<th>MPI</th><td colspan="4">Not measured: it)"));
    for (const char* outside : {"<script", "src=", "href=", "url(", "@import"}) EXPECT_FALSE(contains(text, outside));
    EXPECT_EQ(ended.at("/expert_loads"), views == 2 ? "[10,0,10,20]" : "[45,0,45,90]");
    EXPECT_EQ(base::namesIn(folder_.path()), (std::vector<std::string>{"page.html", "routing.csv"}));
  }
}

TEST_F(ReportPage, HasATabForEachSizeOfASweep) {
  ASSERT_EQ(report("bench --ranks 1 --dtype fp8 --layout rank --experts 2 --topk 1" + kQuickly).exit, 0);
  for (const char* label : {">8 tokens, timed<", ">128 tokens, timed<", ">4096 tokens, timed<"}) {
    EXPECT_TRUE(contains(page(), label));
  }
  EXPECT_EQ(occurrences(page(), " checked>"), 1);
}

TEST_F(ReportPage, IsWrittenUnderALauncherByRankZeroAlone) {
  const int port = freePort();
  std::deque<Program> ranks;
  for (int rank = 0; rank < 2; ++rank) {
    ranks.emplace_back("bench --combine-input ordinary --report " + path_ + kQuickly + routing_,
                       launched(rank, 2, port));
  }
  for (Program& rank : ranks) EXPECT_EQ(rank.wait().exit, 0);
  EXPECT_TRUE(says("PASS"));
  EXPECT_TRUE(contains(page(), "rank 1 to rank 1: 10 rows"));
  EXPECT_FALSE(contains(page(), "not-to-be-printed"));
}

TEST_F(ReportPage, ShowsAWrongBitAndDoesNotTimeSuchAJob) {
  forgetJobVariables();
  const ProbeFlags flags{.job = {.ranks = "2", .report = path_},
                         .workload = {.hidden = "16", .tokens = "2", .routing = "skewed"}};
  const ProbeSeams seams{.afterCombine = [](const Group& group, int round, const Tensor& rows) {
    if (group.rank == 1 && round == 1) rows.row<std::uint16_t>(1)[0] ^= 1;
  }};
  EXPECT_EQ(runProbe(
                flags, [](const Report&) {}, seams),
            ExitCode::kFail);
  EXPECT_TRUE(says("FAIL"));
  EXPECT_TRUE(contains(page(), "<li>rank 1, round 1: token 1 came back"));
  EXPECT_TRUE(contains(page(), "<h2>Traffic"));
  EXPECT_FALSE(contains(page(), "Memory floor"));
}

TEST_F(ReportPage, NeverLeavesAnEarlierVerdictAndNamesARankThatDies) {
  folder_.write("page.html", "PASS");
  Program program("bench --ranks 2 --hidden 16 --iterations 10000000 --report " + path_ + routing_);
  const pid_t victim = program.awaitChildren(2)[1];
  EXPECT_TRUE(says("UNFINISHED"));
  kill(victim, SIGKILL);
  EXPECT_EQ(program.wait().exit, 1);
  EXPECT_TRUE(says("FAIL"));
  EXPECT_TRUE(contains(page(), "<dt>At fault</dt><dd><b>rank 1</b>"));
}

TEST_F(ReportPage, KeepsUsersTextAsText) {
  const std::string name = "<img a=\"b\" c='d'>&amp;{}\x01";
  const std::string escaped = "&#60;img a=&#34;b&#34; c=&#39;d&#39;&#62;&#38;amp;{}&#xfffd;";
  const std::string file = folder_.write(name, kRouting);
  EXPECT_EQ(
      runWords({"bench", "--tokens", "1", "--iterations", "1", "--warmup", "0", "--routing", file, "--report", path_})
          .exit,
      0);
  EXPECT_TRUE(contains(page(), escaped));
  EXPECT_FALSE(contains(page(), "<img"));
  EXPECT_EQ(runWords({"probe", "--layout", name, "--report", path_}).exit, 64);
  EXPECT_TRUE(says("FAIL"));
  EXPECT_TRUE(contains(page(), "&#60;img"));
  EXPECT_FALSE(contains(page(), "<img"));
}

TEST_F(ReportPage, ThatCannotBeWrittenIsRefusedBeforeTheRun) {
  const std::string input = folder_.path() + "/routing.csv";
  std::filesystem::create_directory(path_);
  for (const std::string& path : {input, path_, folder_.path() + "/absent/page.html"}) {
    const Ended ended = run("probe --report " + path);
    EXPECT_EQ(ended.exit, 64);
    EXPECT_EQ(occurrences(ended.err, "--report"), 1) << ended.err;
  }
  EXPECT_EQ(base::firstLine(input), "expert_0,expert_1");
}

TEST_F(ReportPage, ComparesWithGivenResults) {
  const std::string bench = "bench --ranks 2 --tokens 8" + kQuickly;
  const std::string earlier = folder_.write("earlier.json", run(bench + " --json").out);
  const std::string mpi =
      folder_.write("mpi.json", "\xef\xbb\xbf" + resultOf(R"("contestant": "mpi", "round_trip_us": 1250)"));
  ASSERT_EQ(report(bench + " --baseline " + earlier + " --baseline " + mpi).exit, 0);
  EXPECT_TRUE(contains(page(), R"(<th>earlier.json</th><td class="track">)"));
  EXPECT_TRUE(contains(page(), ">1.25 ms<"));
  EXPECT_EQ(occurrences(page(), "<th>MPI</th>"), 1);
  EXPECT_TRUE(contains(run(bench + " --baseline " + mpi).err, "give --report"));
}

TEST_F(ReportPage, RefusesResultsThatCannotBeCompared) {
  const std::initializer_list<std::pair<std::string, const char*>> cases{
      {resultOf(R"("round_trip_us": 5)", 32), R"(its hidden is "32", but this run's is 16)"},
      {resultOf(R"("round_trip_us": 0)"), "a positive number"},
      {resultOf(R"("round_trip_us": NaN)"), "a positive number"},
      {resultOf(R"("verdict": "FAIL")"), "there is no round_trip_us"},
      {R"({"format_version": 1, "round_trip_us": 5})", "shape"},
      {"[1]", "there is no round_trip_us"}};
  for (const auto& [content, cause] : cases) {
    const Ended ended = report("bench --tokens 8 --baseline " + folder_.write("given.json", content) + kQuickly);
    EXPECT_EQ(ended.exit, 64);
    EXPECT_TRUE(contains(ended.err, "given.json"));
    EXPECT_TRUE(contains(ended.err, cause));
  }
}

TEST_F(ReportPage, MeasuresMpiWhereItsBaselineIsBuilt) {
  const std::string bench = "bench --ranks 2 --tokens 8" + kQuickly;
  ASSERT_EQ(report(bench).exit, 0);
  ASSERT_EQ(static_cast<bool>(contains(page(), "there is no crossdock-bench-baseline")), !CROSSDOCK_HAS_BASELINE);
  if (!CROSSDOCK_HAS_BASELINE) return;
  EXPECT_TRUE(contains(page(), "Not measured: there is no mpirun"));
  ASSERT_EQ(run(bench + " --report " + path_).exit, 0);
  EXPECT_TRUE(contains(page(), R"(<th>MPI</th><td class="track">)"));
}

TEST(LargePage, StaysSmallAndStillShowsOneSlowRankAndOneHotPair) {
  constexpr std::size_t kRanks = 1023;
  Activity activity{.roundTrips = 1,
                    .rowsFrom = std::vector<float>(kRanks * kRanks, 8),
                    .waitSeconds = std::vector<float>(kRanks * kRanks, 1e-6F),
                    .phases = std::vector<Activity::Phases>(kRanks),
                    .expertLoads = std::vector<double>(4 * kRanks, 10)};
  for (std::size_t rank = 0; rank < kRanks; ++rank) {
    activity.nodeOfRank.push_back(static_cast<int>(rank / 8));
    activity.hostOfRank.push_back(fmt::format("host{}", rank / 8));
    activity.rankOfExpert.insert(activity.rankOfExpert.end(), 4, static_cast<int>(rank));
    activity.waitSeconds[rank * kRanks + 777] = 2e-3F;
    activity.phases[rank][0][4] = {3e-3F, rank == 777 ? 0 : 2e-3F};
  }
  activity.rowsFrom[1022 * kRanks + 301] = 5000;
  activity.expertLoads[2345] = 70;
  const std::string text = toHtml(
      {.command = "bench", .views = {{.label = "", .activity = activity, .bytesPerRow = 2}}}, {ExitCode::kPass}, {});
  EXPECT_LT(text.size(), 1'500'000);
  for (const char* part : {"rank 301 to rank 1022: 5,000 rows", "waited 2.00 ms for rank 777", "<span>rank 777</span>",
                           "<b>rank 777</b>66% of all waiting, on host97", "expert 2345, on rank 586: 70"}) {
    EXPECT_NE(text.find(part), std::string::npos) << part;
  }
  for (const char* nonsense : {"nan", "inf"}) EXPECT_EQ(text.find(nonsense), std::string::npos);
}

TEST(PageNumbers, HaveThreeDigitsOnBothSidesOfEveryUnit) {
  const std::initializer_list<std::pair<double, const char*>> times{
      {0, "0"}, {85e-9, "85 ns"}, {999.7e-9, "1.00 µs"}, {9.996e-6, "10.0 µs"}, {0.12345, "123 ms"}, {75, "75.00 s"}};
  for (const auto& [seconds, text] : times) EXPECT_EQ(formatSeconds(seconds), text);
  const std::initializer_list<std::pair<double, const char*>> amounts{
      {0, "0"}, {0.25, "0.25"}, {99.96, "100"}, {999.6, "1,000"}, {1234567, "1,234,567"}};
  for (const auto& [amount, text] : amounts) EXPECT_EQ(formatAmount(amount), text);
}

}  // namespace
}  // namespace crossdock::tools
