#pragma once
#include "core/health.h"
