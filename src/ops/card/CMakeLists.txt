target_sources(crossdock_ops PRIVATE bridge_card.cpp card.cpp check.cpp privacy.cpp prose.cpp record.cpp)
