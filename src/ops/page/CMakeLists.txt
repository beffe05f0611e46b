target_sources(crossdock_ops PRIVATE activity.cpp charts.cpp html.cpp page.cpp phases.cpp sections.cpp style.cpp)
