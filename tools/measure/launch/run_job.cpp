#include "measure/launch/run_job.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <mutex>

#include "common/document/atomic_file.hpp"
#include "common/ranks/gather.hpp"
#include "common/text.hpp"
#include "measure/launch/local_ranks.hpp"
#include "measure/launch/watchdog.hpp"
#include "measure/page/page.hpp"

namespace crossdock::tools {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// How long a rank with bad input waits for the others, to spare them the whole timeout.
constexpr double kRefusalSeconds = 5;

std::string describeFault(const Error& error) {
  if (error.ranks().empty()) return "the job failed";
  const std::string who = formatRanks(error.ranks());
  switch (error.code()) {
    case ErrorCode::kRankGone:
      return who + " exited";
    case ErrorCode::kTimeout:
      return who + " missed a deadline";
    case ErrorCode::kLinkDown:
      return "a link of " + who + " is down";
    case ErrorCode::kMismatch:
      return who + " disagreed with the rest";
    default:
      return who + " failed";
  }
}

/// Collective. Throws the first rank's refusal, if there is any.
void shareRefusal(const Group& group, const std::optional<Error>& mine) {
  for (const std::string& bytes : gatherMessages(group, mine ? encodeOutcome(*mine) : "")) {
    const auto outcome = decodeOutcome(bytes);
    if (const Error* error = outcome ? std::get_if<Error>(&*outcome) : nullptr) throw Error(*error);
  }
}

/// Anything else is more likely an input, named by mistake.
bool namesPage(const std::string& path) {
  const std::string extension = folded(std::filesystem::path(path).extension().string());
  return extension == "html" || extension == "htm";
}

class JobRunner {
 public:
  JobRunner(std::string_view command, const Publish& publish) : command_(command), publish_(publish) {}

  ExitCode run(const JobFlags& flags, const Prepare& prepare) {
    page_ = flags.report;
    try {
      const auto launch = findLaunch(flags, settings_);
      rank_ = launch ? launch->rank : 0;
      plan_ = planJob(flags, launch, settings_);
      deadline_ = Clock::now() + std::chrono::duration_cast<Clock::duration>(plan_.timeLimitSeconds * 1s);
      if (plan_.launch) {
        runAsRank(*plan_.launch, prepare);
      } else {
        runLocally(read(prepare));
      }
    } catch (...) {
      fail(currentError(), settings_);
    }
    return exit_;
  }

 private:
  RankWork read(const Prepare& prepare) {
    const Watchdog watchdog(deadline_, [this] { expire("the input files were still being read", {}); });
    if (page_) reservePage(*page_);
    RankWork work = prepare(plan_, settings_);
    if (rank_ == 0) say(fmt::format("{} with\n{}", command_, settings_.describe()));
    return work;
  }

  /// A page that cannot be written stops the run now, and not after it.
  void reservePage(const std::string& path) {
    if (!namesPage(path)) rejectInput(fmt::format("--report is {}; give a name that ends in .html", inQuotes(path)));
    settings_.values.push_back({"report", path, "--report"});
    if (rank_ != 0) return;
    try {
      writeFileAtomically(path, unfinishedHtml(command_));
    } catch (const Error& error) {
      page_.reset();
      rejectInput(fmt::format("--report: {}", error.what()));
    }
  }

  void runLocally(const RankWork& work) {
    const LocalResult result = runLocalRanks(plan_.ranks, plan_.timeoutSeconds, deadline_, work);
    if (!result.outcome) {
      return fail(overtime(formatRanks(result.unfinished) + " had not finished", result.unfinished), settings_);
    }
    if (const auto* report = std::get_if<Report>(&*result.outcome)) return finish(*report, "");
    const auto& error = std::get<Error>(*result.outcome);
    std::string message = error.what();
    if (!result.bystanders.empty()) {
      message += fmt::format("\ncrossdock: {} stopped as a result", formatRanks(result.bystanders));
    }
    finish(reportOf(error, settings_), message);
  }

  void runAsRank(const Launch& launch, const Prepare& prepare) {
    RankWork work;
    try {
      work = read(prepare);
    } catch (...) {
      return refuse(launch, currentError());
    }
    std::atomic<const char*> stage = "was still waiting for the other ranks at the rendezvous";
    const Watchdog watchdog(deadline_, [&] { expire(fmt::format("rank {} {}", rank_, stage.load()), settings_); });
    Group group;  // It outlives a failure's report, since rank 0's end of it serves the other ranks.
    try {
      group = joinJob(launch, plan_.timeoutSeconds);
      stage = "had not finished";
      shareRefusal(group, std::nullopt);
      requireSameSettings(group, settings_);
      const Report report = work(group);
      finish(report, rank_ == 0 ? "" : fmt::format("rank {}: {}", rank_, verdictOf(report.exit)));
      meet(group);  // A launcher may kill rank 0 in mid-report once another rank exits with a failure.
    } catch (...) {
      failAsRank(currentError(rank_));
    }
  }

  void refuse(const Launch& launch, const Error& cause) {
    const Error error(cause.code(), fmt::format("rank {}: {}", rank_, cause.what()), {rank_});
    fail(error, settings_);
    try {
      const double patience = std::min({kRefusalSeconds, plan_.timeoutSeconds, plan_.timeLimitSeconds});
      shareRefusal(joinJob(launch, patience), error);
    } catch (const Error&) {
      return;  // Either the refusal itself, or a sign that nobody is left to tell.
    }
  }

  void failAsRank(const Error& error) {
    const int speaker = speakerFor(error, rank_, plan_.ranks);
    if (speaker == rank_ || (rank_ == 0 && !error.breaksExchange())) return fail(error, settings_);
    finish(reportOf(error, settings_),
           fmt::format("rank {} stops because {}; rank {} prints the cause", rank_, describeFault(error), speaker));
    std::this_thread::sleep_for(200ms);  // Lets it do so before the launcher reacts to this rank's exit.
  }

  [[nodiscard]] Error overtime(const std::string& state, std::vector<int> ranks) const {
    return {ErrorCode::kTimeout,
            fmt::format("the time limit of {} s passed, and {}; raise --time-limit if that is too short",
                        plan_.timeLimitSeconds, state),
            std::move(ranks)};
  }

  [[noreturn]] void expire(const std::string& state, const Settings& settings) {
    fail(overtime(state, {}), settings);
    std::_Exit(static_cast<int>(exit_));
  }

  void fail(const Error& error, const Settings& settings) { finish(reportOf(error, settings), error.what()); }

  [[nodiscard]] Report reportOf(const Error& error, const Settings& settings) const {
    Report report = failureReport(command_, error, settings);
    if (page_) report.html = toHtml(command_, error, report, settings);
    return report;
  }

  /// Only the first result counts: the watchdog may race with the work.
  void finish(const Report& report, const std::string& message) {
    const std::lock_guard lock(finishing_);
    if (std::exchange(finished_, true)) return;
    exit_ = report.exit;
    if (!message.empty()) say(message);
    if (rank_ != 0) return;
    if (page_ && namesPage(*page_)) writePage(*page_, report.html);
    publish_(report);
  }

  /// The result is printed all the same, but a run without its page does not pass.
  void writePage(const std::string& path, const std::string& page) {
    try {
      writeFileAtomically(path, page);
    } catch (const Error& error) {
      say(fmt::format("--report: {}", error.what()));
      if (exit_ == ExitCode::kPass || exit_ == ExitCode::kInconclusive) exit_ = ExitCode::kFail;
    }
  }

  std::string_view command_;
  const Publish& publish_;
  Flag page_;
  int rank_ = 0;
  JobPlan plan_;
  Settings settings_;
  Clock::time_point deadline_;
  std::mutex finishing_;
  bool finished_ = false;
  ExitCode exit_ = ExitCode::kFail;
};

}  // namespace

ExitCode runJob(std::string_view command, const JobFlags& flags, const Prepare& prepare, const Publish& publish) {
  return JobRunner(command, publish).run(flags, prepare);
}

int speakerFor(const Error& error, int rank, int ranks) {
  const std::vector<int>& culprits = error.ranks();
  if (culprits.empty()) return error.reporter() < 0 ? rank : error.reporter();
  if (!error.breaksExchange()) return culprits.front();
  if (error.code() != ErrorCode::kRankGone && error.code() != ErrorCode::kTimeout) {
    return error.reporter() < 0 ? rank : error.reporter();
  }
  // Several ranks can find a death or a silence at once, so the reporter is not unique.
  for (int survivor = 0; survivor < ranks; ++survivor) {
    if (!std::binary_search(culprits.begin(), culprits.end(), survivor)) return survivor;
  }
  return rank;
}

}  // namespace crossdock::tools
