#include "recipes/manifest/commands.hpp"

#include "common/document/document.hpp"
#include "common/report.hpp"

namespace crossdock::tools::manifest {

ExitCode printManifest(std::string_view kind, Writer writer, const Flags& flags, const Publish& publish) {
  Notes notes;
  const std::string text = writer(flags, notes);
  for (const std::string& note : notes) say(note);
  Node report = reportHead("manifest " + std::string(kind), ExitCode::kPass);
  report.set("manifest", text);
  report.set("notes", notes);
  publish({ExitCode::kPass, text, writeJson(report)});
  return ExitCode::kPass;
}

}  // namespace crossdock::tools::manifest
