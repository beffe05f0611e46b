#pragma once

// `a.b=value` on the command line, as Hydra spells it.

#include <string_view>

#include "common/document/node.hpp"
#include "recipes/layout/fields.hpp"

namespace crossdock::tools {

/// Whether the word has the form a.b=value, +a.b=value, ++a.b=value or ~a.b.
[[nodiscard]] bool isOverride(std::string_view word);
/// Its a.b.
[[nodiscard]] std::string_view pathOf(std::string_view word);

/// Without a plus, the key must be in the recipe, be one that is read, or name a variable, so that a misspelt key
/// cannot pass. Throws kInvalidArgument.
void applyOverride(Node& config, std::string_view word, Dialect dialect);
/// Applies a word that isOverride(), whatever its key.
void forceOverride(Node& config, std::string_view word, const Place& place);

/// Makes any sections that are missing or null. Throws kInvalidArgument if a value stands where a section should.
void setPath(Node& config, std::string_view path, Node value);

}  // namespace crossdock::tools
