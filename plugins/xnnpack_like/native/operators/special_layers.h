/* The kinds of special_layers.fbs. */
#pragma once

#define SPECIAL_KINDS(X)
