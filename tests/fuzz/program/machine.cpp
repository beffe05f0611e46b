// The files from which the program learns about a machine.

#include "common/machine/machine.hpp"

#include <elf.h>

#include <algorithm>
#include <array>

#include "common/machine/counters.hpp"
#include "common/machine/nccl_conf.hpp"
#include "fuzz/target.hpp"
#include "inspect/doctor/elf.hpp"
#include "inspect/environment/profile.hpp"

namespace crossdock::fuzz {
namespace {

using namespace tools;
using namespace std::string_literals;

template <typename... Records>
std::string packed(const Records&... records) {
  std::string bytes;
  (bytes.append(reinterpret_cast<const char*>(&records), sizeof records), ...);
  return bytes;
}

/// A shared library with one of everything that is read, and nothing else.
std::string smallLibrary() {
  const std::string names = "\0.rodata\0liba.so\0call\0V_1\0"s;
  const std::array<std::pair<Elf64_Word, std::string>, 6> sections{{
      {SHT_NULL, ""},
      {SHT_STRTAB, names},
      {SHT_DYNAMIC,
       packed(Elf64_Dyn{DT_SONAME, {9}}, Elf64_Dyn{DT_NEEDED, {9}}, Elf64_Dyn{DT_RUNPATH, {17}}, Elf64_Dyn{})},
      {SHT_DYNSYM, packed(Elf64_Sym{}, Elf64_Sym{17, ELF64_ST_INFO(STB_GLOBAL, STT_FUNC), 0, 1, 0, 0})},
      {SHT_GNU_verdef, packed(Elf64_Verdef{1, 0, 1, 1, 0, sizeof(Elf64_Verdef), 0}, Elf64_Verdaux{22, 0})},
      {SHT_PROGBITS, "NCCL_A\0NCCL_B\0"s},
  }};
  Elf64_Ehdr header{};
  std::copy_n(ELFMAG "\2\1\1", SELFMAG + 3, header.e_ident);
  header.e_type = ET_DYN;
  header.e_shoff = sizeof header;
  header.e_shentsize = sizeof(Elf64_Shdr);
  header.e_shnum = sections.size();
  header.e_shstrndx = 1;
  std::string table;
  std::string contents;
  for (const auto& [type, bytes] : sections) {
    const std::size_t offset = sizeof header + sections.size() * sizeof(Elf64_Shdr) + contents.size();
    table += packed(Elf64_Shdr{type == SHT_PROGBITS ? 1U : 0U, type, 0, 0, offset, bytes.size(), 1, 0, 0, 0});
    contents += bytes;
  }
  return packed(header) + table + contents;
}

void readElf(std::string_view input) {
  const std::optional<doctor::ElfFile> file = doctor::ElfFile::read(scratchFile("liba.so", input));
  refuseUnless(file.has_value());
  const doctor::ElfFile& elf = file.value();
  for (const std::string_view name : elf.exports) check(elf.defines(name), "an export is defined");
  refuseUnless(elf.defines("call") && elf.defines("V_1") && !elf.constantsFrom("NCCL_").empty());
}

void readConf(std::string_view input) {
  NcclConf conf;
  parseNcclConf(input, "nccl.conf", conf);
  for (const auto& [name, value] : conf.values) check(name.find('\n') == std::string::npos, "a name is on one line");
  refuseUnless(conf.flaws.empty());
}

constexpr std::array<std::pair<const char*, const char*>, 19> kSysfs{{
    {"sys/class/dmi/id/product_name", "p5.48xlarge"},
    {"sys/class/net/eth0/device", ""},
    {"sys/class/net/eth0/speed", "100000"},

    {"sys/class/net/eth0/operstate", "up"},
    {"sys/class/net/bond0/lower_eth0", ""},
    {"sys/class/net/bond0/bonding/slaves", "eth0 eth1"},
    {"sys/class/infiniband/r0/ports/1/state", "4: ACTIVE"},
    {"sys/class/infiniband/r0/ports/1/rate", "400 Gb/sec (4X NDR)"},
    {"sys/class/infiniband/r0/ports/1/link_layer", "Ethernet"},
    {"sys/class/infiniband/r0/ports/1/gids/0", "fe80::1"},
    {"sys/class/infiniband/r0/ports/1/gids/3", "::ffff:c000:0201"},
    {"sys/class/infiniband/r0/ports/1/gid_attrs/ndevs/0", "eth0"},
    {"sys/class/infiniband/r0/ports/1/gid_attrs/ndevs/3", "eth0"},
    {"sys/class/infiniband/r0/ports/1/gid_attrs/types/3", "RoCE v2"},
    {"sys/class/infiniband/r0/ports/1/counters/port_xmit_data", "123456"},
    {"sys/module/efa/version", "2.10.0g"},
    {"proc/driver/nvidia/gpus/0000:3b:00.0/information", "Model: \t NVIDIA H100"},
    {"proc/thread-self/net/route", "Iface\tDestination\nbond0\t00000000\t01"},
    {"proc/thread-self/net/dev", "Inter-|\n  eth0: 1 2 3 4 5 6 7 8 900 10"},
}};

/// Form feeds separate the contents of the files above.
void readSysfs(std::string_view input) {
  static Inputs written(kSysfs.size(), "\f");
  refuseUnless(input.find("..") == std::string_view::npos);
  Inputs contents = piecesOf(input, '\f');
  contents.resize(kSysfs.size());
  for (std::size_t file = 0; file < kSysfs.size(); ++file) {
    if (contents[file] != written[file]) scratchFile("machine/"s + kSysfs.at(file).first, contents[file]);
  }
  written = contents;

  const Machine machine = readMachine(scratchFolder() + "/machine");
  static_cast<void>(machine.moduleVersion("efa"));
  for (const CounterReading& reading : readCounters({"r0", "eth0"}, machine.pathOf("/sys"))) {
    check(!reading.source.empty(), "a counter says where it came from, or why it is missing");
  }
  for (const char* what : {"roce-devices", "infiniband-devices", "tcpxo-host-nic"}) {
    const Found found = discover({"NAME", what}, machine);
    check(found.value.empty() != found.failure.empty(), "discovery has a value or a reason");
  }
  refuseUnless(!discover({"NAME", "roce-gid-index"}, machine).value.empty());
}

std::string soundSysfs() {
  std::string input;
  for (const auto& [path, contents] : kSysfs) input += contents + "\n\f"s;
  return input;
}

}  // namespace

Targets machineTargets() {
  return {{"elf", 2000, readElf, {smallLibrary()}},
          {"nccl_conf", 5000, readConf, {"# Site\nNCCL_DEBUG=WARN\n\nNCCL_SOCKET_IFNAME==eth0\n"}},
          {"sysfs", 200, readSysfs, {soundSysfs()}}};
}

}  // namespace crossdock::fuzz
