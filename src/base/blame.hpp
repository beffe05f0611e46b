#pragma once

#include <string>

#include "crossdock/error.hpp"

namespace crossdock::base {

/// Runs `parse` on something that `peer` sent. Parsers do not know the sender, so this names it in their errors.
template <typename Parse>
decltype(auto) blaming(int peer, const Parse& parse) {
  try {
    return parse();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kProtocol || !error.ranks().empty()) throw;
    throw Error(ErrorCode::kProtocol,
                "rank " + std::to_string(peer) + " broke the protocol: " + error.what() +
                    "; check that all ranks run the same build, and that nothing else writes to their ports",
                {peer});
  }
}

}  // namespace crossdock::base
