// `env` and `run`, as a shell sees them.

#include <fmt/core.h>

#include <csignal>
#include <filesystem>

#include "common/document/document.hpp"
#include "inspect/environment/resolve.hpp"
#include "mutation.hpp"
#include "program.hpp"

namespace crossdock::tools {
namespace {

/// What Kubernetes makes of a value; it would put another variable in place of $(NAME).
std::string inPod(const std::string& text) {
  std::string value;
  for (std::size_t at = 0; at < text.size(); ++at) {
    value += text.compare(at, 2, "$(") == 0 ? "<expanded>" : text.substr(at, 1);
    if (text.compare(at, 2, "$$") == 0) ++at;
  }
  return value;
}

TEST(Env, AnyValueSurvivesEveryFormatAndRun) {
  std::vector<std::string> values{
      "",    " a  b ", "it's \"so\"",         "$HOME ${HOME} $(HOME) $$ $$( `id`", "a\nb\n", "\\n", "# no: x", "yes",
      "010", "null",   "\t\r\x1b\u00e9\u2028"};
  Random random(6, Stream::kRows);
  for (int i = 0; i < 60; ++i) {
    values.push_back(mutated(values[2] + values[3] + values[4], random));
    std::erase(values.back(), '\xff');
  }
  Node variables = Node::map();
  std::string printAll = "printf '%s\\0'";
  std::string expected;
  for (std::size_t i = 0; i < values.size(); ++i) {
    variables.set(fmt::format("V{:02}", i), values[i]);
    printAll += fmt::format(" \"${{V{:02}-unset}}\"", i);
    expected += values[i] + '\0';
  }
  // The file's name ends up in a comment.
  const TempFolder folder;
  const std::string profile = folder.write("p\necho text\n.yaml", writeYaml(Node::map({{"env", variables}})));
  const auto print = [&](const char* format) { return runWords({"env", "--profile", profile, "--format", format}); };

  EXPECT_EQ(runWords({"run", "--profile", profile, "--", "sh", "-c", printAll}).out, expected);
  for (const char* shell : {"sh", "bash"}) {
    EXPECT_EQ(runWords({"run", "--", shell, "-c", print("sh").out + printAll}).out, expected);
  }
  const Ended json = print("json");
  const Node pod = parseYaml(print("k8s").out, Place::of("k8s"));
  std::size_t seen = 0;
  for (const Node& entry : pod.require("env").items()) {
    const std::string& name = entry.require("name").text();
    if (!name.starts_with('V')) continue;
    EXPECT_EQ(json.at("/variables/" + name + "/value"), values.at(seen));
    EXPECT_EQ(entry.require("value").kind(), Node::Kind::kString);
    EXPECT_EQ(inPod(entry.require("value").text()), values.at(seen++));
  }
  EXPECT_EQ(seen, values.size());
}

TEST(Env, ShowsEachOrigin) {
  const TempFile profile("name: Zürich\nenv: {A: 1, B: 2}\n");
  const std::string out = run("env --deterministic --profile " + profile.path(), {{"B", "3"}, {"OTHER", "4"}}).out;
  EXPECT_TRUE(contains(out, "export A='1'  # profile Zürich\nexport B='3'  # user\n"));
  EXPECT_TRUE(contains(out, "export NCCL_ALGO='Ring'  # determinism rules, version 1\n"));
  EXPECT_FALSE(contains(out, "OTHER"));
}

TEST(Env, TellsSecretsFromOtherNames) {
  for (const char* name : {"HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "CROSSDOCK_TOKEN",
                           "CROSSDOCK_TOKN", "github_pat"}) {
    EXPECT_TRUE(isSecret(name)) << name;
  }
  for (const char* name : {"EP_TOKENS", "TOKENIZERS_PARALLELISM", "NCCL_IB_PKEY", "HF_TOKEN_PATH", "NCCL_PAT_ENABLE",
                           "OFI_NCCL_MR_KEY_SIZE", "PATH"}) {
    EXPECT_FALSE(isSecret(name)) << name;
  }
  EXPECT_TRUE(isSecret("https_proxy", "http://me:word@localhost:1"));
  EXPECT_FALSE(isSecret("https_proxy", "http://localhost/@me"));
}

TEST(Env, NeverPrintsASecretButRunPassesItOn) {
  const TempFile profile("env: {A_TOKEN: hunter2-a, B_KEY: hunter2-b}\nderived:\n  C: x${A_TOKEN}\n  D: ${C}\n");
  const TempFile script("set -x\nexport E_PASSWORD=hunter2-of-a-script\nexport F=-$E_PASSWORD\necho $B_KEY\n");
  const Variables own{{"B_KEY", "hunter2-own"}, {"CROSSDOCK_TOKEN", "hunter2-t"}};
  const std::string flags = " --profile " + profile.path() + " --source " + script.path();
  for (const char* format : {"sh", "json", "k8s"}) {
    const Ended ended = run("env" + flags + " --format " + format, own);
    EXPECT_EQ(ended.exit, 0);
    EXPECT_FALSE(contains(ended.out + ended.err, "hunter2"));
    EXPECT_TRUE(contains(ended.out, "CROSSDOCK_TOKEN"));
    EXPECT_EQ(occurrences(ended.out, "secretKeyRef"), format[0] == 'k' ? 7 : 0);
  }
  EXPECT_EQ(run("run" + flags + " -- printenv B_KEY D F", own).out, "hunter2-own\nxhunter2-a\n-hunter2-of-a-script\n");
  const TempFile failing("set -x\nG_TOKEN=hunter2-g\nexport H_TOKEN=hunter2-h\necho $H_TOKEN\nexit 3\n");
  EXPECT_FALSE(contains(run("env --source " + failing.path()).err, "hunter2"));
}

TEST(Source, TakesOverChangesButTheUsersOwnWin) {
  const TempFolder folder;
  const std::string first = folder.write("it's a script.sh", R"sh(
    [[ $0 != "$BASH_SOURCE" && $# == 0 ]] || return 1
    echo noise; cd /; exec 3>/dev/null 9>/dev/null; read -r ignored
    export NEW=$'a\nb=c' OWN=theirs NCCL_NET=IB GONE=1 LD_LIBRARY_PATH=/vendor PYTHONPATH=/v:$PYTHONPATH
    export MODULEPATH=/m:$MODULEPATH
    NOT_EXPORTED=1
    unset KEPT)sh");
  const std::string second = folder.write("second.sh", "export LATER=$OWN; unset GONE; exit 0\n");
  const Ended ended = runWords(
      {"env", "--json", "--profile", "tcp", "--source", first, "--source", second},
      {{"OWN", "mine"}, {"KEPT", "1"}, {"LD_LIBRARY_PATH", "/mine"}, {"PYTHONPATH", ""}, {"MODULEPATH", "/o"}});
  ASSERT_EQ(ended.exit, 0) << ended.err;
  const Variables expected{{"NEW/value", "a\nb=c"},
                           {"NEW/origin", "script " + first},
                           {"OWN/value", "mine"},
                           {"OWN/origin", "user"},
                           {"NCCL_NET/value", "IB"},
                           {"NCCL_IB_DISABLE/origin", "profile tcp"},
                           {"LD_LIBRARY_PATH/value", "/vendor:/mine"},
                           {"LD_LIBRARY_PATH/origin", "script " + first + ", joined with user"},
                           {"PYTHONPATH/value", "/v"},
                           {"MODULEPATH/value", "/m:/o"},
                           {"LATER/value", "mine"}};
  for (const auto& [pointer, value] : expected) EXPECT_EQ(ended.at("/variables/" + pointer), value);
  for (const char* name : {"GONE", "NOT_EXPORTED", "PWD", "SHLVL"})
    EXPECT_FALSE(contains(ended.at("/variables"), name));
  EXPECT_TRUE(contains(ended.err, "your KEPT is kept"));
  EXPECT_TRUE(contains(ended.err, "noise"));
}

TEST(Source, AScriptThatFailsStartsNothing) {
  const Variables cases{{"echo 'set NCCL_LIB_DIR' >&2; return 1", "exited with status 1"},
                        {": ${NCCL_LIB_DIR:?is needed}", "NCCL_LIB_DIR: is needed"},
                        {"set -e\nfalse\nexport B=2", "exited with status 1"},
                        {"set -euo pipefail\nNIC=$(exit 3)\nexport NIC", "exited with status 3"},
                        {"if then", "syntax error"},
                        {"exec true", "left the shell"},
                        {"yes", "printed more than 64 MiB"},
                        {"kill -KILL $$", "crashed (Killed)"},
                        {"# comment\nexport A=1\r\n", "line 2: there is a carriage return"},
                        {"\ufeffexport A=1\n", "byte-order mark"}};
  for (const auto& [text, message] : cases) {
    const TempFile script(text);
    const Ended ended = run("run --source " + script.path() + " -- echo started");
    EXPECT_EQ(ended.exit, 64) << text;
    EXPECT_EQ(ended.out, "");
    EXPECT_TRUE(contains(ended.err, message));
  }
  EXPECT_TRUE(contains(run("env --source /no/such.sh").err, "No such file"));
  const TempFile endless("sleep 600\n");
  EXPECT_TRUE(contains(errorOf([&] { (void)sourceScript(endless.path(), {}, 0.05); }), "did not finish within 0.05 s"));
}

TEST(Source, ALongOutputKeepsItsEndAndShowsNoPartOfASecret) {
  const TempFile script("seq 100000; echo $A_TOKEN$(printf %65530s x)");
  const Ended ended = run("env --source " + script.path(), {{"A_TOKEN", "a-secret-that-ends-in-hunter2"}});
  EXPECT_EQ(ended.exit, 0);
  EXPECT_FALSE(contains(ended.err, "ter2"));
  EXPECT_TRUE(contains(run("env --source " + TempFile("seq 100000").path()).err, "99999\n  100000\n"));
}

TEST(Source, NeedsNoShellInThePath) {
  const TempFile script("export NCCL_DEBUG=INFO");
  EXPECT_EQ(run("env --json --source " + script.path(), {{"PATH", "/nowhere"}}).at("/variables/NCCL_DEBUG/value"),
            "INFO");
}

TEST(Source, AScriptEndsWithTheProgramThoughItTrapsSignals) {
  const TempFile started;
  const TempFile script("trap '' TERM; echo $$ >" + started.path() + "; exec sleep 600");
  Program program("env --source " + script.path());
  ASSERT_TRUE(eventually([&] { return started.read().ends_with('\n'); }));
  kill(program.pid(), SIGKILL);
  EXPECT_TRUE(
      eventually([&] { return !std::filesystem::exists(fmt::format("/proc/{}/exe", std::stoi(started.read()))); }));
}

TEST(Source, ADaemonThatAScriptStartsLivesOnAndKeepsNobodyWaiting) {
  const TempFile script("sleep 600 & export DAEMON=$!");
  const pid_t daemon = std::stoi(run("run --source " + script.path() + " -- printenv DAEMON").out);
  std::error_code failure;
  EXPECT_FALSE(std::filesystem::read_symlink(fmt::format("/proc/{}/exe", daemon), failure).empty());
  kill(daemon, SIGKILL);
}

TEST(Run, PassesOnWordsAndTheExitStatus) {
  const Ended ended =
      runWords({"run", "--", "sh", "-c", "printf '[%s]' \"$@\"; exit 37", "sh", "--json", "--", "", "-h", "a b"});
  EXPECT_EQ(ended.out, "[--json][--][][-h][a b]");
  EXPECT_EQ(ended.exit, 37);
  EXPECT_EQ(run("run -- /no/such --json").exit, 127);
  EXPECT_EQ(run("run -- /no/such --json").out, "");
  EXPECT_EQ(run("run --json -- /").at("/exit_code"), "126");
  for (const char* wrong : {"run", "run --", "run true", "env -- true", "env --format xml", "env --profile aws"}) {
    EXPECT_EQ(run(wrong).exit, 64) << wrong;
  }
}

TEST(Run, FindsTheCommandOnTheJobsPath) {
  const TempFolder folder;
  std::filesystem::permissions(folder.write("bin/tool", "#!/bin/sh\necho found\n"), std::filesystem::perms::owner_all);
  EXPECT_EQ(run("run --profile " + folder.write("p.yaml", "env: {PATH: " + folder.path() + "/bin}") + " -- tool").out,
            "found\n");
}

TEST(Run, PassesOnSignals) {
  for (const auto& [signal, exit] : {std::pair{SIGUSR1, 42}, std::pair{SIGTERM, 128 + SIGTERM}}) {
    const TempFile ready;
    Program program({"run", "--profile", "tcp", "--", "sh", "-c",
                     "trap 'exit 42' USR1; echo yes >\"$0\"; while sleep 0.05; do :; done", ready.path()},
                    {});
    ASSERT_TRUE(eventually([&] { return !ready.read().empty(); }));
    kill(program.pid(), signal);
    EXPECT_EQ(program.wait().exit, exit);
  }
}

TEST(Source, AStrictScriptThatSucceedsIsTakenOver) {
  const TempFile script("set -aeuo pipefail\ntrap : EXIT\nfalse || A=1\n");
  EXPECT_EQ(run("run --source " + script.path() + " -- printenv A").out, "1\n");
}

TEST(Env, HeedsNcclConf) {
  const TempFile conf("NCCL_NET=IB\nNCCL_IB_DISABLE=1\nNCCL_ALGO=Tree\n");
  Variables own{{"NCCL_CONF_FILE", conf.path()}};
  const Ended noted = run("env --profile tcp", own);
  EXPECT_TRUE(contains(noted.err, "NCCL_NET from profile tcp overrides the one in " + conf.path() + ", line 1"));
  EXPECT_EQ(occurrences(noted.err, "overrides"), 1);
  const Ended refused = run("run --deterministic -- echo started", own);
  EXPECT_EQ(refused.exit, 1);
  EXPECT_TRUE(contains(refused.err, "NCCL_ALGO is \"Tree\" (from " + conf.path() + ", line 3)"));
  own["NCCL_ALGO"] = "Ring";
  EXPECT_EQ(run("run --deterministic -- echo started", own).out, "started\n");
}

TEST(Env, ValuesThatAreMadeFromEachOtherAreRefused) {
  const TempFolder folder;
  folder.write("base.yaml", "derived:\n  B: ${A}\n");
  for (const char* text : {"derived:\n  C: ${A}\n  A: ${B}\n  B: ${A}\n", "extends: base.yaml\nderived:\n  A: ${B}\n",
                           "\nderived:\n  A: x${A}\n"}) {
    const Ended ended = run("env --profile " + folder.write("p.yaml", text));
    EXPECT_EQ(ended.exit, 64) << text;
    EXPECT_TRUE(contains(ended.err, "p.yaml, line 3: A is made from itself"));
  }
  EXPECT_EQ(
      run("env --profile " + folder.write("p.yaml", "derived:\n  A: $${A}${B}${B}\n  B: x\n  PATH: ${PATH}")).exit, 0);
}

}  // namespace
}  // namespace crossdock::tools
