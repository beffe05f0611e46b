crossdock_layer(crossdock_node
  SOURCES handover.cpp heap.cpp machine.cpp mailbox.cpp neighbour.cpp shared_file.cpp
  USES crossdock_base)
