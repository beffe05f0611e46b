#pragma once

// src/hooks is all that tools/ sees of the library beyond its public API. These are the library's wrappers of Linux.

#include "base/clock.hpp"
#include "base/codec.hpp"
#include "base/descriptor.hpp"
#include "base/files.hpp"
#include "base/resources.hpp"
#include "base/text.hpp"

namespace crossdock::hooks {

using base::Clock;
using base::fromSeconds;
using base::toSeconds;

using base::copyBytes;
using base::Decoder;
using base::Encoder;

using base::Birthplace;
using base::Descriptor;
using base::throwSystemError;

using base::firstLine;
using base::namesIn;

using base::allowedCpus;
using base::availableMemory;
using base::machineId;
using base::privateMemory;

using base::listRanks;
using base::lowered;
using base::trimmed;

}  // namespace crossdock::hooks
