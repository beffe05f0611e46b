#include "inspect/doctor/doctor.hpp"

#include <memory>

#include "command.hpp"

namespace crossdock::tools::cli {

Command doctorCommand() {
  const auto flags = std::make_shared<DoctorFlags>();
  return {
      "doctor",
      "Check this machine's libraries, devices and variables before a job",
      "Exit status: 0 no errors, 1 errors, 2 something that was asked for could not be checked, 64 bad usage.",
      {{"What to check", "--profile", "NAME|FILE", "Check against a cluster profile, as `crossdock run` would apply it",
        &flags->profile},
       {"What to check", "--deterministic", "", "Check the variables against the determinism rules",
        &flags->deterministic},
       {"What to check", "--load", "LIBRARY",
        "Load one of the job's own libraries first, such as libtorch_cuda.so; repeat in the job's order", &flags->load},
       {"What to check", "--image", "", "Check an image without its node: EFA compiled in, CUDA kernels, frameworks",
        &flags->image},
       {"What to check", "--python", "EXE", "Check that this interpreter gets Crossdock's deep_ep; may be repeated",
        &flags->pythons},
       {"What to check", "--import", "MODULE", "A module that must import, in place of --image's; may be repeated",
        &flags->imports},
       {"What to check", "--root", "DIR", "Read sys, proc, dev and etc under this folder; default: /", &flags->root},
       {"How", "--strict", "", "Fail on warnings too", &flags->strict},
       {"How", "--local", "", "Under a launcher, check only this process", &flags->local},
       {"How", "--load-timeout", "SECONDS", "How long one library may take to load; default: 5", &flags->loadTimeout},
       {"How", "--import-timeout", "SECONDS", "How long one module may take to import; default: 300",
        &flags->importTimeout},
       {"How", "--timeout", "SECONDS", "How long to wait for other ranks; default: 60", &flags->timeout}},
      [flags](bool /*json*/, const Publish& publish) { return runDoctor(*flags, publish); }};
}

}  // namespace crossdock::tools::cli
