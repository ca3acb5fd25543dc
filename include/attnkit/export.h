#pragma once

// The library is built with hidden visibility; this marks what it exports.
#define ATTNKIT_API __attribute__((visibility("default")))
