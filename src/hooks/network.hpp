#pragma once

// Doctor and the profiles must see the NICs as an exchange would, and try the link that it would open.

#include "link/net/sysfs.hpp"
#include "link/net/trial.hpp"

namespace crossdock::hooks {

using net::chooseGid;
using net::Gid;
using net::isRoutable;
using net::Nic;
using net::Reach;
using net::splitNames;
using net::Sysfs;

using net::tryLink;

}  // namespace crossdock::hooks
