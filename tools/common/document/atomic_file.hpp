#pragma once

#include <string>
#include <string_view>

namespace crossdock::tools {

/// Whatever happens, `path` holds either all of its old content or all of `content`. An existing file keeps its
/// permissions, and a link to one stays a link. Throws kInvalidArgument for a bad path, and kSystem for a failed write.
void writeFileAtomically(const std::string& path, std::string_view content);

}  // namespace crossdock::tools
