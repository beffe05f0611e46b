#include "inspect/doctor/elf.hpp"

#include <fcntl.h>
#include <gelf.h>

#include <algorithm>

#include "hooks/system.hpp"

namespace crossdock::tools::doctor {
namespace {

void readSection(Elf* elf, Elf_Scn* section, ElfFile& file) {
  GElf_Shdr header{};
  std::size_t sectionNames = 0;
  if (gelf_getshdr(section, &header) == nullptr || elf_getshdrstrndx(elf, &sectionNames) != 0) return;
  const auto nameAt = [&](std::size_t offset, std::size_t table) {
    const char* name = elf_strptr(elf, table, offset);
    return name == nullptr ? "" : name;
  };
  Elf_Data* data = elf_getdata(section, nullptr);
  if (data == nullptr || data->d_buf == nullptr) return;
  if (nameAt(header.sh_name, sectionNames) == std::string_view(".rodata")) {
    file.constants = {static_cast<const char*>(data->d_buf), data->d_size};
  }
  // Each of these finds no entries in a section of another type.
  GElf_Dyn entry{};
  for (int i = 0; gelf_getdyn(data, i, &entry) != nullptr && entry.d_tag != DT_NULL; ++i) {
    const char* text = nameAt(entry.d_un.d_val, header.sh_link);
    if (entry.d_tag == DT_NEEDED) file.needed.emplace_back(text);
    if (entry.d_tag == DT_SONAME) file.soname = text;
    if (entry.d_tag == DT_RPATH) file.rpath = text;
    if (entry.d_tag == DT_RUNPATH) file.runpath = text;
  }
  GElf_Sym symbol{};
  for (int i = 0; header.sh_type == SHT_DYNSYM && gelf_getsym(data, i, &symbol) != nullptr; ++i) {
    if (symbol.st_shndx == SHN_UNDEF || GELF_ST_BIND(symbol.st_info) == STB_LOCAL) continue;
    file.exports.emplace_back(nameAt(symbol.st_name, header.sh_link));
  }
  GElf_Verdef version{};
  GElf_Verdaux name{};
  for (std::size_t at = 0; at < data->d_size && gelf_getverdef(data, static_cast<int>(at), &version) != nullptr;
       at += version.vd_next) {
    if (gelf_getverdaux(data, static_cast<int>(at + version.vd_aux), &name) == nullptr) break;
    file.exports.emplace_back(nameAt(name.vda_name, header.sh_link));
    if (version.vd_next == 0) break;
  }
}

}  // namespace

std::optional<ElfFile> ElfFile::read(const std::string& path) {
  elf_version(EV_CURRENT);
  const hooks::Descriptor opened(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  const std::shared_ptr<Elf> elf(elf_begin(opened.get(), ELF_C_READ_MMAP, nullptr), elf_end);
  const Elf64_Ehdr* header = elf64_getehdr(elf.get());
  if (header == nullptr || header->e_type != ET_DYN || header->e_shnum == 0) return std::nullopt;
  ElfFile file{path, elf};
  for (Elf_Scn* section = nullptr; (section = elf_nextscn(elf.get(), section)) != nullptr;)
    readSection(elf.get(), section, file);
  if (!file.runpath.empty()) file.rpath.clear();
  return file;
}

bool ElfFile::defines(std::string_view name) const { return std::ranges::find(exports, name) != exports.end(); }

std::set<std::string> ElfFile::constantsFrom(std::string_view start) const {
  std::set<std::string> found;
  for (std::size_t at = 0, end = 0; (at = constants.find(start, end)) != std::string_view::npos;) {
    end = constants.find('\0', at);
    found.emplace(constants.substr(at, end - at));
  }
  return found;
}

}  // namespace crossdock::tools::doctor
