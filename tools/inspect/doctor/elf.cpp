#include "inspect/doctor/elf.hpp"

#include <elf.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "hooks/system.hpp"

namespace crossdock::tools::doctor {
namespace {

constexpr std::uint64_t kLargestSection = 256 << 20;
constexpr std::size_t kLongestName = 4096;
constexpr std::size_t kMostLinks = 1024;

std::string_view textAt(std::string_view table, std::uint64_t offset) {
  const std::string_view rest = table.substr(std::min<std::uint64_t>(offset, table.size()), kLongestName);
  return rest.substr(0, rest.find('\0'));
}

template <typename Record>
Record recordAt(std::string_view table, std::uint64_t offset) {
  return hooks::Decoder(table.substr(std::min<std::uint64_t>(offset, table.size()))).get<Record>();
}

}  // namespace

/// Throws kProtocol at anything that does not fit the file.
class ElfFile::Reader {
 public:
  Reader(int file, std::uint64_t size) : file_(file), size_(size) {}

  ElfFile read(bool withConstants) {
    const auto header = recordAt<Elf64_Ehdr>(bytes(0, sizeof(Elf64_Ehdr)), 0);
    require(std::memcmp(header.e_ident, ELFMAG, SELFMAG) == 0 && header.e_ident[EI_CLASS] == ELFCLASS64 &&
            header.e_ident[EI_DATA] == ELFDATA2LSB && header.e_type == ET_DYN &&
            header.e_shentsize == sizeof(Elf64_Shdr));
    sections_.resize(header.e_shnum);
    const std::string table = bytes(header.e_shoff, sections_.size() * sizeof(Elf64_Shdr));
    hooks::copyBytes(sections_.data(), table.data(), table.size());

    const Elf64_Shdr* dynamic = find(SHT_DYNAMIC);
    require(dynamic != nullptr);
    elf_.names_ = contents(dynamic->sh_link);
    readDynamic(contents(*dynamic));
    if (const Elf64_Shdr* symbols = find(SHT_DYNSYM)) readSymbols(contents(*symbols));
    if (const Elf64_Shdr* versions = find(SHT_GNU_verdef)) readVersions(contents(*versions));
    if (withConstants) readConstants(contents(header.e_shstrndx));
    return std::move(elf_);
  }

 private:
  static void require(bool sound) {
    if (!sound) throw Error(ErrorCode::kProtocol, "not a sound shared library");
  }

  [[nodiscard]] std::string bytes(std::uint64_t offset, std::uint64_t count) const {
    require(count <= kLargestSection && offset <= size_ && count <= size_ - offset);
    std::string result(count, '\0');
    require(pread(file_, result.data(), count, static_cast<off_t>(offset)) == static_cast<ssize_t>(count));
    return result;
  }

  [[nodiscard]] std::string contents(const Elf64_Shdr& section) const {
    return bytes(section.sh_offset, section.sh_size);
  }

  [[nodiscard]] std::string contents(std::size_t index) const {
    require(index < sections_.size());
    return contents(sections_[index]);
  }

  [[nodiscard]] const Elf64_Shdr* find(std::uint32_t type) const {
    const auto found =
        std::find_if(sections_.begin(), sections_.end(), [&](const Elf64_Shdr& each) { return each.sh_type == type; });
    return found == sections_.end() ? nullptr : &*found;
  }

  void readDynamic(std::string_view table) {
    for (hooks::Decoder entries(table); !entries.empty();) {
      const auto entry = entries.get<Elf64_Dyn>();
      if (entry.d_tag == DT_NULL) break;
      if (entry.d_tag == DT_NEEDED) elf_.needed.emplace_back(elf_.nameAt(entry.d_un.d_val));
      if (entry.d_tag == DT_SONAME) elf_.soname = elf_.nameAt(entry.d_un.d_val);
      if (entry.d_tag == DT_RPATH) elf_.rpath = elf_.nameAt(entry.d_un.d_val);
      if (entry.d_tag == DT_RUNPATH) elf_.runpath = elf_.nameAt(entry.d_un.d_val);
      require(elf_.needed.size() <= kMostLinks);
    }
    if (!elf_.runpath.empty()) elf_.rpath.clear();
  }

  void readSymbols(std::string_view table) {
    for (hooks::Decoder entries(table); !entries.empty();) {
      const auto symbol = entries.get<Elf64_Sym>();
      if (symbol.st_shndx != SHN_UNDEF && ELF64_ST_BIND(symbol.st_info) != STB_LOCAL)
        elf_.exports_.push_back(symbol.st_name);
    }
  }

  void readVersions(std::string_view table) {
    for (std::uint64_t offset = 0;;) {
      const auto version = recordAt<Elf64_Verdef>(table, offset);
      elf_.exports_.push_back(recordAt<Elf64_Verdaux>(table, offset + version.vd_aux).vda_name);
      if (version.vd_next == 0) return;
      require(version.vd_next >= sizeof version);
      offset += version.vd_next;
    }
  }

  void readConstants(std::string_view sectionNames) {
    for (const Elf64_Shdr& section : sections_) {
      if (textAt(sectionNames, section.sh_name) != ".rodata") continue;
      elf_.constants_ = contents(section);
      return;
    }
  }

  int file_;
  std::uint64_t size_;
  std::vector<Elf64_Shdr> sections_;
  ElfFile elf_;
};

std::optional<ElfFile> ElfFile::read(const std::string& path, bool withConstants) {
  const hooks::Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  try {
    ElfFile elf = Reader(file.get(), status.st_size).read(withConstants);
    elf.path = path;
    return elf;
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::string_view ElfFile::nameAt(std::uint64_t offset) const { return textAt(names_, offset); }

bool ElfFile::defines(std::string_view name) const {
  return std::any_of(exports_.begin(), exports_.end(), [&](std::uint32_t offset) { return nameAt(offset) == name; });
}

std::set<std::string> ElfFile::exportsStartingWith(std::string_view prefix) const {
  std::set<std::string> found;
  for (const std::uint32_t offset : exports_) {
    if (nameAt(offset).starts_with(prefix)) found.emplace(nameAt(offset));
  }
  return found;
}

std::set<std::string> ElfFile::constantsFrom(std::string_view start) const {
  std::set<std::string> found;
  for (std::size_t at = constants_.find(start); at != std::string::npos;) {
    const std::string_view text = textAt(constants_, at);
    found.emplace(text);
    at = constants_.find(start, at + text.size() + 1);
  }
  return found;
}

}  // namespace crossdock::tools::doctor
