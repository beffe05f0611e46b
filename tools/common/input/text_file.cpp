#include "common/input/text_file.hpp"

#include <fmt/core.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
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

std::string fromUtf16(const std::string& path, std::string_view bytes, bool bigEndian) {
  if (bytes.size() % 2 != 0) rejectInput(fmt::format("{} looks like UTF-16 but is cut short; save it again", path));
  const auto unit = [&](std::size_t at) -> char32_t {
    if (at >= bytes.size()) return 0;
    return static_cast<unsigned char>(bytes[at + int{!bigEndian}]) << 8 |
           static_cast<unsigned char>(bytes[at + int{bigEndian}]);
  };
  std::string text;
  for (std::size_t at = 0; at < bytes.size(); at += 2) {
    char32_t code = unit(at);
    if ((code & 0xfc00) == 0xd800 && (unit(at + 2) & 0xfc00) == 0xdc00) {
      at += 2;
      code = 0x10000 + ((code & 0x3ff) << 10 | (unit(at) & 0x3ff));
    }
    appendUtf8(text, code);
  }
  return text;
}

std::string decoded(const std::string& path, std::string bytes) {
  // Without a byte-order mark, UTF-16 shows in the zero half of its first character.
  const bool two = bytes.size() >= 2;
  if (bytes.starts_with("\xfe\xff") || (two && bytes[0] == 0 && bytes[1] != 0)) return fromUtf16(path, bytes, true);
  if (bytes.starts_with("\xff\xfe") || (two && bytes[0] != 0 && bytes[1] == 0)) return fromUtf16(path, bytes, false);
  return bytes;
}

void unifyLineEnds(std::string& text) {
  std::size_t kept = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text[at] != '\r' || text[at + 1] != '\n') text[kept++] = text[at] == '\r' ? '\n' : text[at];
  }
  text.resize(kept);
}

}  // namespace

void appendUtf8(std::string& text, char32_t code) {
  constexpr std::array<unsigned, 4> kLeads{0x00, 0xc0, 0xe0, 0xf0};
  int tail = int{code >= 0x80} + int{code >= 0x800} + int{code >= 0x10000};
  text += static_cast<char>(kLeads[tail] | code >> (6 * tail));
  while (tail-- > 0) text += static_cast<char>(0x80 | (code >> (6 * tail) & 0x3f));
}

std::string readTextFile(const std::string& path, std::size_t limit) {
  constexpr std::string_view kByteOrderMark = "\ufeff";
  std::string text = readBytes(path, limit);
  rejectKnownFormats(path, text);
  text = decoded(path, std::move(text));
  if (text.find('\0') != std::string::npos) rejectInput(fmt::format("{} is not text; save it as UTF-8", path));
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  if (text.ends_with('\x1a')) text.pop_back();  // DOS's end-of-file mark.
  if (trimmed(text).empty()) rejectInput(fmt::format("{} is empty", path));
  unifyLineEnds(text);
  return text;
}

}  // namespace crossdock::tools
