// Stands in for the real header, so that the tile order compiles for the host.
#pragma once

#include <cstdint>

#define CUTE_DEVICE inline
