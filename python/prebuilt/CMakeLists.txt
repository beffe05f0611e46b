# Stands in for the root project when a wheel is made from a folder that is already built; see scripts/python-install.
cmake_minimum_required(VERSION 3.22)
project(crossdock_prebuilt LANGUAGES NONE)

install(SCRIPT ${CROSSDOCK_BUILD_FOLDER}/python/native/bundle.cmake COMPONENT python)
