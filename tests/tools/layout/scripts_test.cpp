// Launch scripts: what the shell would make of them, and the layout that they give.

#include <fmt/core.h>

#include <cstdio>
#include <filesystem>
#include <memory>

#include "common/input/environment.hpp"
#include "recipes/layout/layout.hpp"
#include "recipes/shell/doubt.hpp"
#include "recipes/shell/script.hpp"
#include "support.hpp"

namespace crossdock::tools {
namespace {

std::string wordsOf(const std::string& text) {
  std::string all;
  for (const Invocation& invocation : readScript(text, Place::of("f"), false).invocations) {
    for (const Node& word : invocation.words) all += "<" + withoutMarks(word.text()) + ">";
  }
  return all;
}

/// Of a script of our own, in which `launch` only prints its words.
std::string printedByBash(const std::string& text) {
  const TempFile script("launch() { printf '<%s>' launch \"$@\"; }\n" + text);
  FILE* pipe = popen(("env -i bash " + script.path()).c_str(), "r");  // NOLINT(cert-env33-c)
  std::string printed;
  for (int c = 0; (c = std::fgetc(pipe)) != EOF;) printed += static_cast<char>(c);
  EXPECT_EQ(pclose(pipe), 0);
  return printed;
}

TEST(Shell, ExpandsWordsAsBashDoes) {
  for (
      const char* text : {
          "launch -a 'b c' \"d $ e\"f\\ g \"\" # h\nlaunch -i \\\n j;launch -k 2>/dev/null",
          R"(N=2; M=${M:-4}; E=; launch -x $N ${M}0 '$N' $E "$E" ${E:-"a b" c} "${E-no}" ${N:+yes} ${Z:=5} $Z)",
          "A=(\n -x '1 2' # no\n)\nA+=(y); A[3]=z; launch \"${A[@]}\" ${A[@]} \"${A[*]}\" ${#A[@]} \"${E[@]}\"",
          R"(P=a/b.c/d.sh; launch -p ${P##*/} ${P#*/} ${P%.*} ${P%%.*} ${P/b/x} ${P//./_} ${P:2:3} ${#P} ${P^^})",
          R"(A=6; launch -n $(( (A - 2) * ${A} / $A % 3 + 10 )) $((2**3)) $((-7/2)) $((A>5 ? 1 : 2)) $((A++)) $A)",
          R"(f() { local A=$1; shift; B=$A; launch -f "$@" $#; }; A=0; f 1 "2 3" 4; launch -g $A $B)",
          R"sh(g() { echo "-$1"; echo no >/dev/null; return 0; echo no; }; launch $(g a) `g b` "$(seq 2 2 6)" $(dirname a/b/c))sh",
          R"(A=1; (A=2); A=3 true; B=$(A=4); true | A=5; A=6 & wait; [ -n $UNSET ] && A=7; launch -a $A)",
          R"(N=A; eval "$N=2; B=\$A"; declare -i C=2*A; C+=3; let D=C+1 D*=2; launch -e $A $B $C $D ${!N})",
          R"(set -- a b c; shift; for w; do L+=$w; done; IFS=,; S=1,2; launch -s $L $S "$*" "${@:2}")",
          R"(for i in 1 2 3 4; do [ $i = 2 ] && continue; ((i == 4)) && break; S+=$i; done; launch -l $S $i)",
          R"(M=a-3B; [[ $M == *-[0-9]B && ! ($M == "*B" || -z $M) ]] && X=1; case $M in b|a*) Y=2;; *) Y=3; esac
              launch -m $X $Y)",
          R"(A=1; export A=2 B=$A; f() { local A=3 C=$A; local A; launch -d $A $B $C; }; f; declare -a L; launch -l $L)",
          R"(P=a/b/c; launch -p ${P::1} ${P//\//_} $(expr 2 \* 3); IFS=$'\n\t'; S='1 2'; launch -s $S)",
          "A=$(cat <<E\n-a 1\nE\n); read -r -d '' B <<E\n -b 2\nE\nlaunch $A $B $(cat <<<'-c')",
          R"(X=-a N=4; [ "$X" = -a ] && [[ N -eq 4 ]] && A=1; (return 0 2>/dev/null) || B=2; launch -t $A $B)",
          R"(IFS=, read -ra A <<<1,,2; read -r -a B <<<"${NONE:-}"; printf -v C '[%s]' 1; launch "${A[@]}" $(printf -- '-p\n') $C ${#B[@]})",
          R"(add() { local -n R=$1; R+=("$2"); g; }; g() { local R=x; }; L=(a); R=r; add L b; add L c; launch -n ${L[@]} $R)",
          R"(A=1; declare -n R=A; R=2; ((R++)); B=$R; unset R; launch -r $B ${A:-gone})",
          R"(launch -p $(printf 't|%.0s' 1 2 3) $(printf '%s-%s,' a b c) $(printf x y))",
          R"(exec {fd}>/dev/null; trap ': --ep 4' EXIT; launch -x)",
          "A=1\n: <<-'X'\n\tA=2 it's\n\tX\nB=$(: <<Y\n)\nY\n)\nlaunch -h $A",
      }) {
    EXPECT_EQ(wordsOf(text), printedByBash(text)) << text;
  }
}

class RandomScript {
 public:
  std::string statements(int depth) {
    std::string text;
    for (auto count = 1 + random_() % 3; count > 0; --count) text += statement(depth) + '\n';
    return text;
  }

 private:
  std::string pick(const std::vector<std::string>& some) { return some[random_() % some.size()]; }
  std::string name() { return pick({"A", "B", "C"}); }
  std::string value() { return pick({"1", "2", "3", '$' + name(), "${U:-4}", "$((" + name() + " + 1))", "$(echo 5)"}); }
  /// The reader cannot tell the last two.
  std::string condition() {
    return pick(
        {"[ $" + name() + " = 2 ]", "[[ $" + name() + " -lt 3 ]]", "((" + name() + " % 2))", "[ -d / ]", "! [ -d / ]"});
  }

  std::string statement(int depth) {
    const std::string v = name();
    const std::string x = value();
    if (depth == 0 || random_() % 3 == 0) {
      return pick({v + '=' + x, "((" + v + " *= 2))", "let " + v + "+=1", "export " + v + '=' + x,
                   "eval " + v + '=' + x, "read " + v + " <<<7", "printf -v " + v + " %d 8", v + '=' + x + " true",
                   ": <<E\n" + v + "=9\nE"});
    }
    const std::string test = condition();
    const std::string body = statements(depth - 1);
    const std::string other = statements(depth - 1);
    const std::string f = fmt::format("f{}", depth);
    return pick({fmt::format("if {}; then\n{}else\n{}fi", test, body, other),
                 fmt::format("{} && {{\n{}:; }} || {{\n{}}}", test, body, other),
                 fmt::format("for i in 1 2; do\n{}{} && {}\n{}done", body, test, pick({"break", "continue"}), other),
                 fmt::format("for i in $(printf '%d ' 1 2 3); do\n{}done", body),
                 fmt::format("case ${} in 1|3)\n{};;\n*)\n{}esac", v, body, other), fmt::format("(\n{})", body),
                 fmt::format("unused() {{\n{}}}", body),
                 fmt::format("{0}() {{\nlocal {1}=$1\n{2}{3} && return\n{4}}}\n{0} {5}", f, v, body, test, other, x)});
  }

  std::mt19937 random_{18};
};

TEST(Shell, WhatItKnowsOfRandomScriptsIsWhatBashFinds) {
  constexpr std::size_t kScripts = 200;
  RandomScript random;
  std::vector<std::string> scripts;
  std::string all;
  while (scripts.size() < kScripts) {
    scripts.push_back("A=1 B=2 C=3\n" + random.statements(2) + R"(launch -- "$A" "$B" "$C")");
    all += "(\n" + scripts.back() + "\n); echo\n";
  }
  const std::vector<std::string> lines = splitList(printedByBash(all), '\n');
  ASSERT_GE(lines.size(), kScripts);
  std::size_t known = 0;
  for (std::size_t at = 0; at < kScripts; ++at) {
    const std::vector<Node> words = readScript(scripts[at], Place::of("f"), false).invocations.back().words;
    const std::vector<std::string> found = splitList(lines[at], '>');
    ASSERT_EQ(words.size() + 1, found.size()) << scripts[at];
    for (std::size_t word = 2; word < words.size(); ++word) {
      if (!isKnown(words[word].text())) continue;
      EXPECT_EQ('<' + words[word].text(), found[word]) << scripts[at];
      ++known;
    }
  }
  EXPECT_GT(known, kScripts * 3 / 2);
  EXPECT_LT(known, kScripts * 3);
}

TEST(Shell, BrokenAndEndlessScriptsNameTheirLine) {
  std::string doubling = "A=aaaaaaaa\n";
  for (int line = 0; line < 40; ++line) doubling += "A=$A$A\n";
  for (const auto& bad : Cases{{"a\n'b", "f, line 2: a quote is never closed"},
                               {"A=(1", "never closed"},
                               {"x ${A", "never closed"},
                               {"x\nif true; then y", "line 2: this `if` is never closed"},
                               {"for a in b; do c; fi", "does not expect \"fi\""},
                               {"declare -n A=$(pick)", "which variable A stands for"},
                               {"f() { local A; declare -g A=1; }; f", "past the local A"},
                               {doubling, "expand to more than"},
                               {"A='a '; for i in $(seq 17); do A=$A$A; done; x $A", "more than 65536 words"},
                               {"IFS=$(seq 99); x", "IFS is too long"},
                               {"shopt -s lastpipe", "is not read"},
                               {"A=\u201c--tp 2\u201d", "curly quotes"},
                               {"f() { f; }; f", "nest too deeply"},
                               {"A='eval $A'; eval $A", "nest too deeply"},
                               {std::string(100, '(') + " a", "never closed"},
                               {"while :; do while :; do while :; do :; done; done; done", "takes too long"}}) {
    EXPECT_TRUE(contains(errorOf([&] { wordsOf(bad.first); }), bad.second));
  }
}

Ended withMiddle(const std::string& middle) {
  return layoutOf("SIZE=${1:-big}\nEP=2\nARGS=(--tp 1)\n" + middle + "\nx.py --ep $EP \"${ARGS[@]}\"\n");
}

TEST(Script, OnlyWhatCanChangeTheLayoutHasToBeSettled) {
  for (const auto& [middle, ep] : Cases{
           {"if [ -f x ]; then\n ARGS+=(--wandb-project demo)\nelse\n LOG=1\nfi", "2"},
           {"for n in $(cat hosts); do ssh $n date; done; while ! ping x; do sleep 1; done", "2"},
           {"if [ $SIZE = small ]; then EP=1; elif [[ \"$SIZE\" == big ]]; then EP=4; else EP=8; fi", "4"},
           {"if test $EP -gt 2\nthen\n if [ -f x ]; then EP=1; fi\nelse\n ARGS+=(--ep 8)\nfi", "8"},
           {"if [ -f x ]; then EP=4; fi; EP=8", "8"},
           {"if [ -f x ]; then EP=4; else EP=4; fi", "4"},
           {"if [ -f x ]; then EP=4; else exit 1; fi", "4"},
           {"cd somewhere && EP=4 || exit 1", "4"},
           {"never() { EP=4; x.py --ep 16; }", "2"},
           {"cat >notes <<END\nEP=4 isn't set\nEND", "2"},
           {"[ -z \"$WANTED\" ] && WANTED=4; EP=$WANTED", "4"},
           {"if [ $# -lt 1 ] || [ -z \"$DATA\" ]; then exit 1; fi", "2"},
           {"while getopts e: o; do EP=$OPTARG; done; while [ $# -gt 0 ]; do EP=$1; shift; done", "2"},
           {"python convert.py --ep 1; python -m sglang.launch_server --tp 8; srun --nodes 1 date", "2"},
           {"unset EP; : <<END >$((N = 2))\n${EP:=4}\nEND\n((EP *= N))", "8"},
           {"if [ -z \"$DATA\" ]; then echo usage; exit; fi", "2"},
           {"while true; do x.py --tp 1 --ep 2 && break; done", "2"},
           {"A='--ep 4'; [ -f x ] && A+='\n--lr 1'; ARGS+=($A)", "4"},
           {"(set -a); X=4; EP=$(bash -c 'x.py --tp 1 --ep ${X:-2}'); EP=2", "2"},
           {"bash -s 2 <<'E'\nx.py --tp 1 --ep ${1:-4}\nE  ", "2"},
           {"DATA=<where the data is>/text", "2"},
       }) {
    const Ended ended = withMiddle(middle);
    ASSERT_EQ(ended.exit, 0) << middle << ended.err;
    EXPECT_EQ(ended.at("/ep"), ep) << middle;
  }
  for (const char* middle :
       {"if [ -f x ]; then EP=4; fi", "if [ -f x ]; then ARGS+=(--cp 2); fi", "if [ -f x ]; then ARGS=(--lr 1); fi",
        "for EP in $SIZES; do date; done", "[ -f x ] && { date; EP=4; }", "grep -q a b || EP=4",
        "if [ $SIZE = big ] && [ $OTHER = 1 ]; then EP=4; fi", "case $OTHER in a) EP=4;; esac",
        "while read a; do ARGS+=(model.context_parallel_size=2); done", "if [ -f x ]; then unset EP; fi",
        "f() { [ -f x ] && return; EP=4; }; f", "if [ -f x ]; then f() { EP=4; }; fi; f",
        "K=tensor; [ -f x ] && K=expert; ARGS=(--$K-model-parallel-size 2)", "[ -n \"$HOME\" ] && EP=4",
        "declare -F f || EP=4", "false | true || EP=4", "[ -f x ] && C='export EP=4; date'; eval $C",
        "A=2 B=2; while ping x; do EP=$A; A=$B; B=4; done"}) {
    SCOPED_TRACE(middle);
    expectBadInput(withMiddle(middle), "depends on the branch or loop on line 4");
  }
  for (const char* middle :
       {"read EP", "read; EP=${REPLY:-4}", "A=({1..4}); EP=${#A[@]}", "readonly EP; EP=4", "read -raEP",
        "a=0; declare -A M; M[a]=4; EP=${M[a]}", "mapfile -t ARGS <flags", "printf -v EP %d 4", "((EP <<= 1))",
        "EP=$(nproc)", "eval EP=$(nproc)", "ARGS+=($(<flags))", "set -- -e 4; getopts e: EP"}) {
    SCOPED_TRACE(middle);
    expectBadInput(withMiddle(middle), "depends on the command on line 4");
  }
  expectBadInput(withMiddle("f() { [ -f x ] && local EP; EP=4; }; f"), "depends on the branches of f");
  expectBadInput(withMiddle("use_a() { EP=4; }; use_$2"), "line 4: only a run could settle which function");
  expectBadInput(withMiddle("EP=$2"), "line 5: --ep depends on $2, which the script does not set");
  expectBadInput(withMiddle("case $SIZE in small) ;; *) exit 1; esac"), "line 4: the script fails here");
  expectBadInput(withMiddle("x.py --tp 1 --ep 4"), "line 5: this launch differs in expert_model_parallel_size");
  EXPECT_TRUE(contains(withMiddle("eval \"$(conda hook)\"").at("/notes/0"), "line 4: what `eval` runs is not known"));
}

TEST(Script, WhatHasNoDefaultMayStayUnknown) {
  const Ended ended = layoutOf("torchrun --nnodes $N --nproc-per-node 8 x.py --ep 2 --global-batch-size $1");
  EXPECT_EQ(valuesOf(ended, {"exit_code", "world", "gbs", "ep"}), "0 null null 2");
  EXPECT_TRUE(contains(ended.at("/notes/0"), "--world"));
  EXPECT_TRUE(contains(ended.at("/notes/1"), "--global-batch-size is unknown"));
  EXPECT_EQ(valuesOf(layoutOf("B=1; [ -f x ] && B=2; x.py --ep 2 --micro-batch-size $B"), {"ep", "mbs"}), "2 null");
}

TEST(Script, SlurmGivesTheNodesThatTheScriptAsksFor) {
  const std::string launch = "\ntorchrun --nnodes ${SLURM_NNODES:-1} --nproc-per-node 8 x.py --ep 2\n";
  for (const auto& [head, world] : Cases{{"#SBATCH --nodes=2", "16"},
                                         {"#SBATCH -p a -N 3 # all", "24"},
                                         {"#SBATCH --nodes=2-4", "null"},
                                         {"sbatch -N 4 <<'E'", "null"}}) {
    EXPECT_EQ(layoutOf(head + launch).at("/world"), world) << head;
  }
}

TEST(Script, MpirunGivesTheWorldUnlessItStartsALauncher) {
  EXPECT_EQ(layoutOf("mpirun --bind-to none -n 6 python x.py --ep 2 -n 4").at("/world"), "6");
  EXPECT_EQ(layoutOf("mpirun -np 2 torchrun --nnodes 2 --nproc-per-node 8 x.py --ep 2").at("/world"), "16");
  EXPECT_EQ(layoutOf("mpirun -np 2 torchrun x.py --ep 2").at("/world"), "null");
}

TEST(Script, WhatSurroundsALaunchDoesNotHideIt) {
  for (const char* text :
       {"D=$(python3 -c 'import torch_npu' && echo npu || echo gpu); [ $D = gpu ] && E=2; x.py --ep $E",
        "pkill -f 'x.py --ep 4'; x.py --ep 2",
        R"(ip() { a || b; }; ray job submit --runtime-env-json="{\"IP\":\"$(ip)\"}" -- x.py --ep 2)"}) {
    EXPECT_EQ(layoutOf(text).at("/ep"), "2") << text;
  }
  expectBadInput(layoutOf("x.py --num-experts 8 --moe-expert-parallel-size 8"), "takes the place of Megatron's flags");
}

TEST(Script, FollowsTheFilesThatItSourcesOrStarts) {
  const TempFolder folder;
  folder.write("models/m.sh", "M=(--num-experts ${E:-16})");
  folder.write("jobs/inner.sh", "x.py --ep ${EP:-1} --tp ${TP:-1} \"$@\"");
  const auto layoutOfJob = [&](const std::string& text) {
    return run("layout --json " + folder.write("jobs/run.sh", text));
  };
  for (const std::string source :
       {R"sh(H="$(cd -- "$(dirname "${BASH_SOURCE[0]}")/.." &>/dev/null && pwd)"; . "$H/models/m.sh")sh",
        "source $(dirname $(dirname $(realpath $0)))/models/m.sh", "source models/m.sh",
        "source /other/checkout/models/m.sh", "source $ROOT/models/m.sh"}) {
    const Ended ended =
        layoutOfJob(source + "\nx.py --actor-num-nodes 2 --actor-num-gpus-per-node 4 --colocate ${M[@]}");
    EXPECT_EQ(valuesOf(ended, {"world", "experts", "assumed"}), "8 16 []") << source;
  }
  const Ended unread = layoutOfJob("source /no/such/m.sh\nx.py --ep 2 --colocate ${M[@]}");
  EXPECT_TRUE(contains(unread.at("/notes/0"), "line 1: \"m.sh\" is not known here"));
  EXPECT_TRUE(contains(unread.at("/assumed"), "dispatcher"));
  EXPECT_EQ(layoutOfJob("EP=2; source /no/such/m.sh\nx.py --ep $EP").exit, 2);
  EXPECT_EQ(layoutOfJob("source " + TempFile("EP=4").path() + "\nx.py --ep ${EP:-2}").at("/ep"), "2");

  EXPECT_EQ(valuesOf(layoutOfJob("TP=2; EP=4 srun --nodes 2 --gpus-per-node 4 bash inner.sh --cp 2"),
                     {"world", "tp", "ep", "cp"}),
            "8 1 4 2");
  EXPECT_EQ(layoutOfJob("C='cd x; y.py --ep 4'\nsbatch <<END\nsrun -c 8 bash -xc \"$C\"\nEND").at("/ep"), "4");
  EXPECT_EQ(layoutOfJob("ssh host 'EP=4 bash inner.sh'").at("/ep"), "4");
  EXPECT_TRUE(contains(layoutOfJob("bash gone.sh --ep 2").at("/assumed"), "\"tp\""));
  folder.write("jobs/picky.sh", "\n[ $EP = 8 ] || exit 1\nx.py --ep $EP");
  expectBadInput(layoutOfJob("EP=4 ./picky.sh"), "picky.sh, line 2: the script fails here");
  expectBadInput(layoutOfJob(". ./run.sh"), "more than 32 files are sourced");
}

TEST(Script, ALineWithoutItsBackslashCountsOnlyInAPaste) {
  const std::string text = "x.py --ep 2\n  --cp 2\n";
  EXPECT_EQ(layoutOf(text).at("/cp"), "2");
  const Ended script = layoutOf("#!/bin/bash\n" + text);
  EXPECT_EQ(script.at("/cp"), "1");
  EXPECT_TRUE(contains(script.at("/notes/0"), "line 3: no backslash"));
}

TEST(Script, ALineFromATerminalReadsLikeTheScript) {
  EXPECT_EQ(valuesOf(layoutOf("$ torchrun --nnode 2 --nproc 4 x.py \\\n> --ep 2 \\\n> log"), {"world", "ep"}), "8 2");
  EXPECT_EQ(layoutOf("PET_NNODES=2 torchrun --nproc-per-node 4 x.py --ep 2").at("/world"), "null");
  EXPECT_EQ(layoutOf("x \\ actor_rollout_ref.actor.megatron={context_parallel_size:2}").at("/cp"), "2");
  expectBadInput(layoutOf("x.py --ep 2 --yaml-cfg a.yaml"), "--yaml-cfg takes the place");
  expectBadInput(layoutOf("x.py --num-experts 8 --llm-ep 4"), "--llm-ep takes the place");
}

TEST(Script, DenseLayersSendNothing) {
  const std::string line =
      "x.py --ep 4 --num-experts 8 --global-batch-size 8 --seq-length 64 --hidden-size 64 --num-layers ";
  const std::string two = layoutOf(line + "2").at("/traffic");
  EXPECT_NE(layoutOf(line + "4").at("/traffic"), two);
  for (const char* pattern : {"2", "[0,1,0,1]", "'([0]*2 + [1]*2)'"}) {
    EXPECT_EQ(layoutOf(line + "4 --moe-layer-freq " + pattern).at("/traffic"), two) << pattern;
  }
  EXPECT_TRUE(contains(layoutOf(line + "4 --moe-layer-freq $F").at("/notes/0"), "may count dense layers"));
}

TEST(Script, MessagesLeaveOutTheArgumentsOfCommands) {
  for (const std::string text : {"x.py --ep 2 $(get --key sesame)", "x.py --ep 2 ${A/a/sesame}", ". <(get sesame)",
                                 "bash https://me:sesame@host/a.sh", "ssh host 'KEY=sesame bash a.sh'"}) {
    const Ended ended = layoutOf(text + "\nx.py --ep 2");
    EXPECT_EQ(occurrences(ended.out + ended.err, "sesame"), 0) << text;
  }
}

TEST(Script, VariablesCountAsTheLaunchGetsThem) {
  const Variables shell{{"NCCL_ALGO", "Tree"}, {"NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN", "3"}};
  const std::string unset = "unset -v EP NCCL_ALGO NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN\n";
  const std::string set = "EP=2 NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN=5\n";
  const std::string launch = "x.py --ep ${EP:-8}\n";
  const std::vector<std::string> keys{"exit_code", "ep", "ranks_per_domain"};
  EXPECT_EQ(valuesOf(layoutOf("export " + set + unset + launch, "--deterministic", shell), keys), "0 8 null");
  EXPECT_EQ(valuesOf(layoutOf(unset + "export " + set + launch), keys), "1 2 5");
  EXPECT_EQ(valuesOf(layoutOf("set -a\n" + set + launch + unset), keys), "1 2 5");
  EXPECT_EQ(valuesOf(layoutOf(set + launch), keys), "0 2 null");
}

const std::string kVerl = R"(#!/bin/bash
ENGINE=actor_rollout_ref.actor.megatron
ACTOR=($ENGINE.tensor_model_parallel_size=${TP:-2} $ENGINE.expert_model_parallel_size=4
       actor_rollout_ref.actor.ppo_mini_batch_size=12 actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2)
if [ -f debug ]; then ACTOR+=(trainer.logger='["console"]'); fi
python -m verl.trainer.main_ppo --config-name=ppo_megatron_trainer "${ACTOR[@]}" trainer.nnodes=2 \
  actor_rollout_ref.rollout.n=4 actor_rollout_ref.model.path=$HOME/Qwen3-30B-A3B \
  actor_rollout_ref.rollout.tensor_model_parallel_size=7 actor_rollout_ref.ref.megatron.context_parallel_size=7 "$@"
)";

TEST(Verl, ItsOverridesAndDefaultsGiveTheActorsLayout) {
  const std::string config = "+actor_rollout_ref.actor.megatron.override_transformer_config.";
  Ended ended = layoutOf(kVerl);
  EXPECT_EQ(valuesOf(ended, kSizes), "16 2 1 1 4 2 48 2 alltoall");
  EXPECT_EQ(valuesOf(ended, {"exit_code", "framework", "sequence_parallel", "experts"}), "0 verl true 128");
  ended = layoutOf(kVerl, config + "moe_token_dispatcher_type=flex +actor_rollout_ref.actor.use_dynamic_bsz=True");
  EXPECT_EQ(valuesOf(ended, {"dispatcher", "mbs"}), "flex deepep null");
  EXPECT_TRUE(
      contains(layoutOf(kVerl, "--deterministic " + config + "tp_comm_overlap=True").at("/determinism/overrides"),
               "override_transformer_config.tp_comm_overlap=false"));
  EXPECT_EQ(valuesOf(layoutOf("torchrun --nnodes 2 --nproc-per-node 4 -m verl.trainer.sft_trainer engine=megatron "
                              "engine.expert_model_parallel_size=8 data.train_batch_size=64"),
                     kSizes),
            "8 1 1 1 8 1 64 null alltoall");
}

TEST(Verl, SuggestionsCountTheBatchInPrompts) {
  const std::string fault = "actor_rollout_ref.actor.ppo_mini_batch_size=5 ";
  const Ended broken = layoutOf(kVerl, fault);
  ASSERT_EQ(broken.at("/problems/0/rule"), "batch");
  ASSERT_TRUE(contains(broken.at("/suggestions"), "ppo_mini_batch_size="));
  for (int at = 0; at < occurrences(broken.out, "\"words\""); ++at) {
    const std::string word = broken.at(fmt::format("/suggestions/{}/words/0", at));
    if (word != "--world") {
      EXPECT_EQ(layoutOf(kVerl, fault + word).exit, 0) << word;
    }
  }
}

TEST(Verl, DeepSeekV4sLayersNeedNotDivide) {
  const std::string launch =
      "torchrun --nproc-per-node 8 -m verl.trainer.sft_trainer engine=megatron engine.pipeline_model_parallel_size=4 "
      "model.path=";
  EXPECT_EQ(layoutOf(launch + "DeepSeek-V4-Flash").exit, 0);
  EXPECT_EQ(layoutOf(launch + "DeepSeek-V3").at("/problems/0/rule"), "layers");
}

TEST(Verl, WhatIsNotReadIsNotGuessed) {
  const Ended own = layoutOf(kVerl, "-- --config-name mine");
  EXPECT_EQ(valuesOf(own, {"world", "ep"}), "null 4");
  EXPECT_TRUE(contains(own.at("/assumed"), "\"pp\""));
  EXPECT_EQ(layoutOf("x --config-name ppo_megatron_trainer actor_rollout_ref.a=1 trainer.nnodes=$N").at("/world"),
            "null");
  for (const char* other : {"python -m verl.trainer.main_ppo actor_rollout_ref.actor.fsdp_config.fsdp_size=8",
                            "train.py --train-backend fsdp --global-batch-size 8"}) {
    expectBadInput(layoutOf(other), "line 1: this does not train with Megatron");
  }
}

TEST(Script, DamagedOnesAreReadOrRefused) {
  expectSurvivesDamage(
      kVerl, [](const std::string& text) { std::ignore = reportLayout({.recipe = {.file = TempFile(text).path()}}); },
      200);
}

}  // namespace
}  // namespace crossdock::tools
