target_sources(crossdock_ops PRIVATE
  built_in_profiles.cpp commands.cpp discovery.cpp formats.cpp profile.cpp references.cpp resolve.cpp
  script.cpp)
