#pragma once

#include <span>
#include <string>

#include "recipes/layout/recipe.hpp"
#include "recipes/shell/script.hpp"

namespace crossdock::tools {

/// The recipe of the command that starts training, with `more` words after its own. Throws kInvalidArgument if there is
/// none, or if there are several that differ. Lines that lack their backslash are joined if the text `isPasted`.
[[nodiscard]] Recipe recipeOfScript(const std::string& name, Script script, std::span<const Node> more, bool isPasted);

[[noreturn]] void refusePython(const std::string& path);

}  // namespace crossdock::tools
