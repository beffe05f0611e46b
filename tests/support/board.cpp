#include "support/board.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <stdexcept>
#include <system_error>

namespace crossdock::test {
namespace {

constexpr std::size_t kNoteBytes = std::size_t{16} << 20;

struct Lengths {
  std::size_t key;
  std::size_t value;
};

}  // namespace

struct Board::Page {
  State state;
  std::atomic<std::size_t> used;  ///< Notes below this offset are complete and never change.
  char notes[kNoteBytes];
};

Board::Board(int ranks) : bytes_(ranks * sizeof(Page)) {
  void* memory = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  pages_ = static_cast<Page*>(memory);
}

Board::~Board() { munmap(pages_, bytes_); }

void Board::clear() {
  if (madvise(pages_, bytes_, MADV_REMOVE) != 0) throw std::system_error(errno, std::generic_category(), "madvise");
}

Board::State& Board::state(int rank) const { return pages_[rank].state; }

void Board::append(int rank, std::string_view key, std::string_view value) {
  const std::lock_guard lock(appending_);
  Page& page = pages_[rank];
  const Lengths lengths{key.size(), value.size()};
  const std::size_t end = page.used + sizeof lengths + key.size() + value.size();
  if (end > kNoteBytes) throw std::length_error("this rank has posted too many notes");
  char* next = page.notes + page.used;
  std::memcpy(next, &lengths, sizeof lengths);
  std::copy(value.begin(), value.end(), std::copy(key.begin(), key.end(), next + sizeof lengths));
  page.used = end;
}

std::vector<std::string> Board::find(int rank, std::string_view key) const {
  const Page& page = pages_[rank];
  std::vector<std::string> values;
  for (const char *next = page.notes, *end = page.notes + page.used; next != end;) {
    Lengths lengths{};
    std::memcpy(&lengths, next, sizeof lengths);
    next += sizeof lengths;
    if (std::string_view(next, lengths.key) == key) values.emplace_back(next + lengths.key, lengths.value);
    next += lengths.key + lengths.value;
  }
  return values;
}

}  // namespace crossdock::test
