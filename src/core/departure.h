#pragma once
#include "core/replica.h"
