#include "common/input/text_file.hpp"

#include <fmt/core.h>
#include <iconv.h>

#include <array>
#include <cerrno>
#include <cstdint>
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

/// `bytes` start with a byte-order mark.
std::string fromUtf16(const std::string& path, std::string bytes) {
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<std::intptr_t>(converter) == -1)
    rejectInput(path + " is UTF-16, which this system's iconv lacks; save it as UTF-8");
  std::string text(2 * bytes.size(), '\0');
  char* in = bytes.data();
  char* out = text.data();
  std::size_t left = bytes.size();
  std::size_t room = text.size();
  iconv(converter, &in, &left, &out, &room);
  iconv_close(converter);
  if (left != 0) rejectInput(path + " is UTF-16 that is damaged or cut short; save it again");
  text.resize(text.size() - room);
  return text;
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
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) text = fromUtf16(path, std::move(text));
  if (text.find('\0') != std::string::npos)
    rejectInput(fmt::format("{} is not text, or is UTF-16 without its byte-order mark; save it as UTF-8", path));
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  if (text.ends_with('\x1a')) text.pop_back();  // DOS's end-of-file mark.
  if (trimmed(text).empty()) rejectInput(fmt::format("{} is empty", path));
  unifyLineEnds(text);
  return text;
}

}  // namespace crossdock::tools
