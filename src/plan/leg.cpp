#include "plan/leg.hpp"

#include <algorithm>

#include "crossdock/error.hpp"

namespace crossdock::plan {
namespace {

[[noreturn]] void reject(const char* what) { throw Error(ErrorCode::kProtocol, what); }

}  // namespace

Cursors::Cursors(const Atlas& atlas, Layout layout, std::size_t reach)
    : atlas_(&atlas),
      layout_(layout),
      members_(reach),
      experts_(layout == Layout::kExpert ? atlas.firstPosition(reach) : 0) {}

Load Cursors::grant(std::size_t member, const Load& size, std::span<const std::int32_t>& shares) {
  const std::size_t experts = layout_ == Layout::kExpert ? atlas_->expertsOfMember(member) : 0;
  if (shares.size() < 2 + 2 * experts) reject("its grant is too short");
  const auto within = [](std::int64_t first, std::int64_t count, std::int64_t& end) {
    if (first < 0 || count < 0 || first + count > kMaxRows) reject("its grant is impossible");
    if (count > 0) end = std::max(end, first + count);
    return Span{static_cast<std::int32_t>(first), static_cast<std::int32_t>(first + count)};
  };
  Load end;
  members_[member].records = within(shares[0], shares[1], end.records);
  members_[member].granted = true;
  if (layout_ == Layout::kRank) end.rows = end.records;
  for (std::size_t expert = 0; expert < experts; ++expert) {
    experts_[atlas_->firstPosition(member) + expert] =
        within(shares[2 + expert], shares[2 + experts + expert], end.rows);
  }
  if (!end.fitsIn(size)) reject("its grant lies outside its output");
  shares = shares.subspan(2 + 2 * experts);
  return end;
}

void Cursors::shift(const Outbound& outbound, const Paths& paths, std::span<Slot> slots) const {
  // Index 0 serves the slots that are not in this node.
  Table<std::int32_t> starts(members_.size() + experts_.size() + 2);
  std::int32_t* const firstRecord = starts.data() + 1;
  std::int32_t* const firstRow = firstRecord + members_.size() + 1;
  firstRecord[-1] = firstRow[-1] = 0;
  const Placement& placement = atlas_->placement();
  for (std::size_t index = 0; index < members_.size(); ++index) {
    const Member& member = members_[index];
    const int rank = paths.members[index];
    firstRecord[index] = member.records.next;
    bool matches = member.records.end - member.records.next == outbound.tokensTo[rank];
    if (layout_ == Layout::kExpert) {
      std::int32_t position = atlas_->firstPosition(index);
      for (const int expert : placement.expertsOf(rank)) {
        matches &= experts_[position].end - experts_[position].next == outbound.selections[expert];
        firstRow[position] = experts_[position].next;
        ++position;
      }
    }
    if (member.granted && !matches) reject("a grant contradicts the counts that it answers");
  }

  if (layout_ == Layout::kRank) {
    for (Slot& slot : slots) slot.row = slot.record += firstRecord[slot.member];
    return;
  }
  const Atlas::Entry* const entries = &(*atlas_)[0];
  const std::int32_t* id = outbound.ids.data();
  for (Slot& slot : slots) {
    slot.row += firstRow[entries[*id++].position];
    slot.record += firstRecord[slot.member];
  }
}

void Cursors::place(std::span<const std::int32_t> ids, Slot* slots) {
  const Atlas& atlas = *atlas_;
  reachable_.resize(ids.size());
  std::size_t count = 0;
  for (std::size_t k = 0; k < ids.size(); ++k) {
    if (!atlas.isId(ids[k])) reject("it sent an expert id out of range");
    slots[k] = kEmptySlot;
    reachable_[count] = k;
    count += static_cast<std::size_t>(atlas[ids[k]].member) < members_.size() ? 1 : 0;
  }

  ++token_;
  for (const std::size_t k : std::span(reachable_.data(), count)) {
    const Atlas::Entry& entry = atlas[ids[k]];
    Member& member = members_[entry.member];
    const std::int16_t leads = std::exchange(member.lastToken, token_) != token_ ? 1 : 0;
    if (member.records.end - member.records.next < leads) reject("it sent more tokens than it announced");
    const std::int32_t record = (member.records.next += leads) - 1;
    std::int32_t row = record;
    if (layout_ == Layout::kExpert) {
      Span& rows = experts_[entry.position];
      if (rows.next == rows.end) reject("it sent more rows than it announced");
      row = rows.next++;
    }
    slots[k] = {entry.rank, row, record, static_cast<std::int16_t>(entry.member), leads};
  }
}

bool Cursors::exhausted() const {
  const auto spent = [](const Span& span) { return span.next == span.end; };
  return std::all_of(experts_.begin(), experts_.end(), spent) &&
         std::all_of(members_.begin(), members_.end(), [&](const Member& member) { return spent(member.records); });
}

}  // namespace crossdock::plan
