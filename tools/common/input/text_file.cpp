#include "common/input/text_file.hpp"

#include <fmt/core.h>

#include <array>
#include <bit>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <locale>
#include <memory>
#include <string_view>
#include <utility>

#include "common/text.hpp"

namespace crossdock::tools {
namespace {

using namespace std::string_view_literals;

std::string readBytes(const std::string& path, std::size_t limit) {
  const auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "rbe"), close);
  std::string bytes;
  std::array<char, 1 << 16> block;
  while (file && bytes.size() <= limit) {
    const std::size_t got = std::fread(block.data(), 1, block.size(), file.get());
    if (got == 0) break;
    bytes.append(block.data(), got);
  }
  if (!file || std::ferror(file.get()) != 0) rejectInput(fmt::format("cannot read {}: {}", path, std::strerror(errno)));
  if (bytes.size() > limit) {
    rejectInput(fmt::format("{} is over the limit of {}; check the path, or cut the file down", path,
                            formatBytes(static_cast<double>(limit))));
  }
  return bytes;
}

void rejectKnownFormats(const std::string& path, std::string_view bytes) {
  constexpr std::array kFormats{
      std::pair{"\x1f\x8b"sv, "is compressed with gzip; unpack it first"},
      std::pair{"PK\x03\x04"sv, "is a ZIP archive or a spreadsheet; unpack it, or export it as text"},
      std::pair{"version https://git-lfs"sv, "is only a Git LFS pointer; fetch the file with `git lfs pull`"},
  };
  for (const auto& [signature, advice] : kFormats) {
    if (bytes.starts_with(signature)) rejectInput(fmt::format("{} {}", path, advice));
  }
}

/// `bytes` start with a byte-order mark.
std::string fromUtf16(const std::string& path, std::string_view bytes) {
  std::u16string units(bytes.size() / 2, 0);
  std::memcpy(units.data(), bytes.data(), 2 * units.size());
  if (units[0] != u'\ufeff') {
    for (char16_t& unit : units) unit = std::rotl<std::uint16_t>(unit, 8);
  }
  std::u8string text(3 * units.size(), 0);
  std::mbstate_t state{};
  const char16_t* read = nullptr;
  char8_t* written = nullptr;
  std::use_facet<std::codecvt<char16_t, char8_t, std::mbstate_t>>(std::locale::classic())
      .out(state, units.data(), units.data() + units.size(), read, text.data(), text.data() + text.size(), written);
  if (2 * (read - units.data()) != std::ssize(bytes))
    rejectInput(path + " is UTF-16 that is damaged or cut short; save it again");
  return {text.data(), written};
}

void unifyLineEnds(std::string& text) {
  std::size_t kept = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text[at] != '\r' || text[at + 1] != '\n') text[kept++] = text[at] == '\r' ? '\n' : text[at];
  }
  text.resize(kept);
}

}  // namespace

std::string readTextFile(const std::string& path, std::size_t limit) {
  constexpr std::string_view kByteOrderMark = "\ufeff";
  std::string text = readBytes(path, limit);
  rejectKnownFormats(path, text);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) text = fromUtf16(path, text);
  if (text.find('\0') != std::string::npos)
    rejectInput(fmt::format("{} is not text, or is UTF-16 without its byte-order mark; save it as UTF-8", path));
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  if (text.ends_with('\x1a')) text.pop_back();  // DOS's end-of-file mark.
  if (trimmed(text).empty()) rejectInput(fmt::format("{} is empty", path));
  unifyLineEnds(text);
  return text;
}

}  // namespace crossdock::tools
