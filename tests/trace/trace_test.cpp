// CROSSDOCK_TRACE: the files are read back with an independent JSON parser.

#include <gmock/gmock.h>
#include <sys/resource.h>

#include <cmath>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/files.hpp"
#include "engine/trace_file.hpp"
#include "support/tripwire.hpp"

namespace crossdock::test {
namespace {

namespace fs = std::filesystem;
using engine::TraceFile;
using engine::TraceSpan;
using Json = nlohmann::json;
using testing::ElementsAre;
using testing::HasSubstr;

std::vector<Json> eventsIn(const fs::path& file, const std::string& category) {
  const Json trace = Json::parse(std::ifstream(file));
  EXPECT_EQ(trace.at("format_version"), 1);
  std::vector<Json> events;
  for (const Json& event : trace.at("traceEvents")) {
    if (event.value("cat", "") == category) events.push_back(event);
  }
  return events;
}

std::vector<std::string> namesOf(const std::vector<Json>& events) {
  std::vector<std::string> names;
  names.reserve(events.size());
  for (const Json& event : events) names.push_back(event.at("name"));
  return names;
}

std::int64_t beginOf(const Json& event) { return std::llround(event.at("ts").get<double>() * 1000); }
std::int64_t endOf(const Json& event) { return beginOf(event) + std::llround(event.at("dur").get<double>() * 1000); }

/// Viewers drop spans that overlap without nesting.
void expectNested(const std::vector<Json>& inner, const std::vector<Json>& outer) {
  for (std::size_t i = 0; i < inner.size(); ++i) {
    const auto holds = [&](const Json& each) {
      return beginOf(each) <= beginOf(inner[i]) && endOf(inner[i]) <= endOf(each);
    };
    EXPECT_TRUE(std::any_of(outer.begin(), outer.end(), holds)) << inner[i];
    EXPECT_TRUE(i == 0 || endOf(inner[i - 1]) <= beginOf(inner[i])) << inner[i];
  }
}

class Trace : public testing::Test {
 protected:
  Trace() {
    std::string pattern = fs::temp_directory_path() / "crossdock-trace-XXXXXX";
    root_ = mkdtemp(pattern.data());
    folder_ = root_ / "not" / "yet there";
  }
  ~Trace() override { fs::remove_all(root_); }

  [[nodiscard]] Exchange traced(Rank& rank) const {
    setenv("CROSSDOCK_TRACE", folder_.c_str(), 1);
    return {rank.group(), rank.options(rank.size())};
  }

  [[nodiscard]] std::vector<fs::path> filesEndingIn(const std::string& ending) const {
    std::vector<fs::path> files;
    for (const std::string& name : base::namesIn(folder_)) {
      if (name.ends_with(ending)) files.push_back(folder_ / name);
    }
    return files;
  }

  fs::path root_;
  fs::path folder_;
};

TEST_F(Trace, ShowsCallsPhasesAndWaitsOnOneClock) {
  runRanks(Cluster::of({2, 1}), [&](Rank& rank) {
    Tripwire tripwire;
    Exchange exchange = traced(rank);
    const Tensor ids = Tensor::empty(DType::kInt32, 4, 1);
    std::fill_n(ids.row<int>(0), ids.rows, 0);
    const Tensor x = Tensor::empty(DType::kFP32, 4, 1);
    std::fill_n(x.row<float>(0), x.rows, 1.0F);
    tripwire.makeLate(rank, 2, protocol::CallKind::kDispatch, 0.4);
    const Dispatched got = exchange.dispatchAsync(x, ids).wait();
    exchange.combine(got.rows, got.route);
    rank.sync();
  });
  const std::vector<fs::path> files = filesEndingIn(".json");
  ASSERT_EQ(files.size(), 3);
  for (const fs::path& file : files) {
    const auto calls = eventsIn(file, "call");
    ASSERT_THAT(namesOf(calls), ElementsAre("set-up", "dispatch", "combine"));
    EXPECT_EQ(calls[1].at("args"), (Json{{"call", 1}, {"rows_received", file == files[0] ? 12 : 0}}));
    EXPECT_EQ(calls[1].at("pid"), eventsIn(files[0], "call")[0].at("pid"));
    EXPECT_THAT(namesOf(eventsIn(file, "phase")), testing::IsSupersetOf({"prepare", "headers", "rows"}));
    expectNested(eventsIn(file, "phase"), calls);
    expectNested(eventsIn(file, "wait"), eventsIn(file, "phase"));
  }
  // Rank 0 is waiting for rank 2, on the other node, at the moment when that one enters the call.
  const std::int64_t entry = beginOf(eventsIn(files[2], "call")[1]);
  const auto waits = eventsIn(files[0], "wait");
  EXPECT_EQ(std::count_if(waits.begin(), waits.end(),
                          [&](const Json& wait) {
                            return wait.at("name") == "wait for rank 2" && beginOf(wait) < entry - 50'000'000 &&
                                   endOf(wait) > entry - 50'000'000;
                          }),
            1);
}

TEST_F(Trace, HasAFileForEachExchangeOfEachRankThatAsks) {
  runRanks(Cluster::of({2}), [&](Rank& rank) {
    if (rank.rank() == 1) setenv("CROSSDOCK_TRACE", folder_.c_str(), 1);
    Exchange first(rank.group(), rank.options(2));
    Exchange second(rank.group(), rank.options(2));
    first.barrier();
    second.shrink();
    EXPECT_EQ(second.isProfiling(), rank.rank() == 1);
    rank.sync();
  });
  EXPECT_EQ(filesEndingIn("rank1.json").size(), 3);
  EXPECT_EQ(filesEndingIn(".json").size(), 3);
}

TEST_F(Trace, AFolderThatOneRankCannotWriteFailsAllAlike) {
  std::ofstream(root_ / "file") << "precious";
  const auto messages = runRanks(Cluster::of({3}), [&](Rank& rank) {
    if (rank.rank() == 1) folder_ = root_ / "file";
    try {
      static_cast<void>(traced(rank));
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::kInvalidArgument);
      EXPECT_THAT(error.ranks(), ElementsAre(1));
      rank.setResult(error.what());
    }
  });
  EXPECT_THAT(messages, testing::Each(messages[0]));
  EXPECT_THAT(messages[0], testing::ContainsRegex("rank 1.*CROSSDOCK_TRACE is \".*/file\".*or unset it"));
  EXPECT_EQ(base::firstLine(root_ / "file"), "precious");
}

TEST_F(Trace, HoldsAnErrorAsSoonAsTheCallerHasIt) {
  runRanks(Cluster::of({2}), [&](Rank& rank) {
    Exchange exchange = traced(rank);
    EXPECT_THROW(rank.rank() == 0 ? exchange.refuse("a \"quoted\\\"\n\xff reason") : exchange.barrier(), Error);
    rank.sync();
    if (rank.rank() == 1) rank.die();
    EXPECT_THROW(exchange.barrier(), Error);
    rank.exitNow();
  });
  const fs::path file = filesEndingIn("rank0.json").at(0);
  const auto errors = eventsIn(file, "error");
  ASSERT_EQ(errors.size(), 2);
  EXPECT_THAT(errors[0].at("args").at("message"), HasSubstr("a \"quoted\\\""));
  EXPECT_THAT(errors[1].at("args").at("message"), HasSubstr("rank 1 is gone"));
  EXPECT_EQ(namesOf(eventsIn(file, "call")).back(), "barrier");
}

TEST_F(Trace, OfARankKilledInAHangSaysWhomItWaitedFor) {
  runRanks(Cluster::of({2}), [&](Rank& rank) {
    Exchange exchange = traced(rank);
    if (rank.rank() == 0) {
      exchange.barrier();
      return;
    }
    // The file may be caught in mid-write, so this looks for a word and does not parse.
    EXPECT_TRUE(eventually([&] {
      std::string text;
      getline(std::ifstream(filesEndingIn("rank0.json").at(0)), text, '\0');
      return text.find(R"("unfinished":true,"call":1)") != std::string::npos && text.ends_with("]}\n");
    }));
    rank.kill(0);
    rank.awaitEnd(0);
  });
  const Json last = eventsIn(filesEndingIn("rank0.json").at(0), "wait").back();
  EXPECT_EQ(last.at("name"), "wait for rank 1");
  EXPECT_EQ(last.at("args").at("unfinished"), true);
}

void addCalls(TraceFile& file, std::uint64_t count) {
  for (std::uint64_t call = 0; call < count; ++call) {
    const auto moment = base::Clock::now();
    file.add({.kind = TraceSpan::Kind::kCall, .name = "barrier", .begin = moment, .end = moment, .call = call});
    if (call % 10 == 9) file.save();
  }
}

TEST_F(Trace, KeepsTheLatestEventsInTwoFilesOfBoundedSize) {
  constexpr std::size_t kFull = 4000;
  TraceFile file(folder_, {std::time(nullptr), 1}, 0, 1, kFull);
  addCalls(file, 500);
  const std::vector<fs::path> files = filesEndingIn(".json");
  ASSERT_EQ(files.size(), 2);
  std::vector<int> numbers;
  for (const fs::path& each : files) {
    EXPECT_LT(fs::file_size(each), 2 * kFull);
    for (const Json& call : eventsIn(each, "call")) numbers.push_back(call.at("args").at("call"));
  }
  ASSERT_GT(numbers.size(), 30);
  for (std::size_t i = 0; i < numbers.size(); ++i) EXPECT_EQ(numbers[i], 500 - numbers.size() + i);
}

TEST_F(Trace, WritesItsBufferWhenThatIsFull) {
  TraceFile file(folder_, {std::time(nullptr), 1}, 0, 1);
  for (std::size_t i = 0; i < TraceFile::kBufferedSpans; ++i) file.add({.name = "rows"});
  EXPECT_GT(fs::file_size(filesEndingIn(".json").at(0)), 50 * TraceFile::kBufferedSpans);
}

TEST_F(Trace, EndsWholeWhenTheDiskIsFull) {
  const auto fillDisk = [&] {
    const rlimit room{3000, 3000};
    setrlimit(RLIMIT_FSIZE, &room);
    std::signal(SIGXFSZ, SIG_IGN);
    TraceFile file(folder_, {std::time(nullptr), 1}, 0, 1);
    addCalls(file, 100);
    std::_Exit(0);
  };
  EXPECT_EXIT(fillDisk(), testing::ExitedWithCode(0), "^crossdock: the trace in [^\n]* ends here: File too large\n$");
  EXPECT_EQ(eventsIn(filesEndingIn(".json").at(0), "call").size(), 20);
}

}  // namespace
}  // namespace crossdock::test
